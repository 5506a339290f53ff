#!/usr/bin/env bash
# The named studies. Each is one function of sweeps and reports. Repeat a command to resume it.
# shellcheck disable=SC2317 # The studies are called by name.
set -euo pipefail

STUDIES="\
bullet          TD3's defaults on four PyBullet envs
mujoco          TD3's defaults on three MuJoCo envs
paper-settings  the TD3 paper's settings on HalfCheetah-v5
extensions      TD3's defaults on HalfCheetah-v5, without each extension in turn
hopper-noise    TD3 on Hopper with exploration noise 0.02, 0.1, 0.2 and 0.3
noise-kinds     Gaussian, Ornstein-Uhlenbeck and parameter noise
action-count    overestimation of DQN and Double DQN with 2, 8 and 32 actions
overestimation  DDPG against TD3, and TD3 without each of its three changes
cartpole        episodes to solve CartPole for the DQNs and hill climbing
gridworld       the poster's algorithms, and the choice of k
cliff           falls and convergence for G-learning, Q-learning and Expected SARSA"

USAGE="\
Usage: $0 [OPTION...] STUDY... | all

$STUDIES

--out DIRECTORY  for the runs and reports (default: runs/studies)
--export         also save each study's curves under docs/results
--redraw         train nothing, and report from those saved curves
--quick          one seed and 300 steps; its saved curves stay under --out
--compile        pass --compile to the PyTorch scripts"

NO_EXTENSIONS=(--no-normalize --no-layer-norm --no-actor-norm --no-anneal-lr --saturation-cost 0)
PAPER_VALUES=(--learning-rate 1e-3 --tau 0.005 --noise gaussian --expl-noise 0.1)
PAPER_HILL_CLIMBING=(--noise-factor 2 --noise-max 2 --noise-scale 0.01 --reevaluate-after 0
  --no-single-feature --no-normalize-weights --no-escape-plateaus)

# In a study, `study` names the directory of the next sweeps and report.

study_bullet() {
  run_sweep 3 500000 td3 --env {Hopper,Walker2D,HalfCheetah,Ant}BulletEnv-v0
  write_report
}

study_mujoco() {
  run_sweep 3 300000 td3 --env {Hopper,Walker2d,HalfCheetah}-v5
  write_report
}

study_paper_settings() {
  run_sweep 3 100000 td3 --env HalfCheetah-v5 "${NO_EXTENSIONS[@]}" "${PAPER_VALUES[@]}" \
    --policy-noise 0.2 --hidden 400 --batch-size 100 --learning-starts 10000 --eval-every 5000
  write_report
}

study_extensions() {
  local shared_flags=(--env HalfCheetah-v5 --eval-every 10000)
  run_sweep 3 100000 td3 "${shared_flags[@]}"
  for flag in --no-normalize --no-layer-norm --no-actor-norm --no-anneal-lr --saturation-cost=0; do
    run_sweep 3 100000 td3 "${shared_flags[@]}" "$flag"
  done
  write_report
}

study_hopper_noise() {
  run_sweep 5 500000 td3 --env HopperBulletEnv-v0 --expl-noise 0.02
  run_sweep 3 500000 td3 --env HopperBulletEnv-v0 --expl-noise 0.1 0.2 0.3
  write_report
}

study_noise_kinds() {
  local noise_types=(--noise gaussian ou param)
  run_sweep 5 20000 td3 "${noise_types[@]}" --env Pendulum-v1 --eval-every 2500
  run_sweep 5 50000 td3 "${noise_types[@]}" --env MountainCarContinuous-v0 --eval-every 5000 \
    --expl-noise 0.5
  write_report
}

study_action_count() {
  local shared_flags=(--env noisy_actions:NoisyActions{2,8,32}-v0 --gamma 0.9 --eval-every 5000)
  local search_path
  search_path=$(realpath "$root/tools")
  PYTHONPATH=$search_path run_sweep 5 30000 dqn "${shared_flags[@]}"
  PYTHONPATH=$search_path run_sweep 5 30000 double_dqn "${shared_flags[@]}"
  local labels=(--label dqn DQN --label double_dqn "Double DQN")
  for count in 2 8 32; do
    labels+=(--label "noisy_actions:NoisyActions$count-v0" "$count actions")
  done
  write_report "${labels[@]}"
}

study_overestimation() {
  local shared_flags=(--env Walker2DBulletEnv-v0 --eval-every 10000 "${PAPER_VALUES[@]}")
  run_sweep 5 100000 ddpg "${shared_flags[@]}" --exp-name "DDPG with extensions"
  shared_flags+=("${NO_EXTENSIONS[@]}")
  run_sweep 5 100000 ddpg "${shared_flags[@]}"
  run_sweep 5 100000 td3 "${shared_flags[@]}" --policy-noise 0.2
  run_sweep 5 100000 td3 "${shared_flags[@]}" --policy-noise 0 --exp-name "TD3 without smoothing"
  shared_flags+=(--policy-noise 0.2)
  run_sweep 5 100000 td3 "${shared_flags[@]}" --critics 1 --exp-name "TD3 with one critic"
  run_sweep 5 100000 td3 "${shared_flags[@]}" --policy-frequency 1 --exp-name "TD3 without delay"
  write_report --label ddpg DDPG --label td3 TD3
}

study_cartpole() {
  local shared_flags=(--env CartPole-v0 CartPole-v1 --stop-when-solved)
  run_sweep 10 200000 dqn "${shared_flags[@]}"
  run_sweep 10 200000 double_dqn "${shared_flags[@]}"
  run_sweep 100 500000 hill_climbing "${shared_flags[@]}"
  # These rules get fewer seeds, since an unsolved run takes ten times as long as a solved one.
  run_sweep 30 500000 hill_climbing "${shared_flags[@]}" "${PAPER_HILL_CLIMBING[@]}" \
    --exp-name "hill_climbing with the paper's rule"
  run_sweep 30 500000 hill_climbing "${shared_flags[@]}" --noise-factor 1
  write_report
}

study_gridworld() {
  study=gridworld/learners
  run_sweep 1 250000 compare_tabular --runs 100 --learner g q double-q psi consistent q-rho
  write_report

  study=gridworld/k
  run_sweep 1 250000 compare_tabular --runs 100 --k 1e-6 1e-5 1e-4 1e-3 auto
  write_report
}

study_cliff() {
  run_sweep 1 250000 compare_tabular --env cliff --runs 100 --learner q expected-sarsa
  run_sweep 1 250000 compare_tabular --env cliff --runs 100 --k 1e-6 1e-5 1e-4
  write_report
}

# run_sweep SEED_COUNT TOTAL_TIMESTEPS SCRIPT [FLAG...]
run_sweep() {
  if $redraw; then
    return
  fi
  local seed_count=$1
  local total_timesteps=$2
  local script=$3
  shift 3
  if $quick; then
    seed_count=1
    total_timesteps=300
  fi
  if $compile && [[ $script =~ ^(td3|ddpg|dqn|double_dqn)$ ]]; then
    set -- "$@" --compile
  fi
  local sweep_status=0
  "$python" "$root/tools/sweep.py" "$script" --out "$output_directory/$study" \
    --seeds "$seed_count" --total-timesteps "$total_timesteps" "$@" || sweep_status=$?
  if ((sweep_status == 130)); then
    exit 130
  fi
  # The study continues after a failed run, which its report lists.
  if ((sweep_status != 0)); then
    exit_status=1
  fi
}

# write_report [FLAG...], where a flag of report.py such as --label OLD NEW may be given.
write_report() {
  local directory=$output_directory/$study
  local archive=$archive_directory/${study//\//-}.json.gz
  if $redraw; then
    set -- "$archive" "$@"
  elif $export_curves; then
    set -- "$directory" --export "$archive" "$@"
  else
    set -- "$directory" "$@"
  fi
  "$python" "$root/tools/report.py" --out "$directory" --width 6.75 "$@"
}

exit_with_error() {
  echo "$1" >&2
  exit 1
}

root=$(dirname "$0")
python=${PYTHON:-python}
study_names=$(cut -d' ' -f1 <<<"$STUDIES")
selected_studies=()
output_directory=
quick=false
compile=false
export_curves=false
redraw=false
exit_status=0

while (($#)); do
  case $1 in
    --quick) quick=true ;;
    --compile) compile=true ;;
    --export) export_curves=true ;;
    --redraw) redraw=true ;;
    --out)
      [[ -n ${2:-} ]] || exit_with_error "--out has no value; specify a directory"
      output_directory=$2
      shift
      ;;
    all)
      for name in $study_names; do
        selected_studies+=("$name")
      done
      ;;
    -h | --help)
      echo "$USAGE"
      exit
      ;;
    *)
      grep -qxF -- "$1" <<<"$study_names" || exit_with_error "no study $1; run $0 for the list"
      selected_studies+=("$1")
      ;;
  esac
  shift
done
if ((${#selected_studies[@]} == 0)); then
  echo "$USAGE"
  exit
fi
if $redraw && $export_curves; then
  exit_with_error "--redraw reads the curves that --export writes; specify one of them"
fi

if $quick; then
  output_directory=${output_directory:-runs/quick-studies}
  archive_directory=$output_directory
else
  output_directory=${output_directory:-runs/studies}
  archive_directory=$root/docs/results
fi
for study in "${selected_studies[@]}"; do
  "study_${study//-/_}"
done
exit $exit_status
