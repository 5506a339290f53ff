# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.13", "gymnasium[classic-control]>=1.4", "tyro", "tqdm", "filelock",
#   "psutil", "wandb", "moviepy"]
# ///
"""DQN: a network learns the value of each action from replayed steps, and acts on the largest.
The largest of several noisy estimates is too high on average, so DQN overestimates. (Mnih et
al., Nature 518, 2015. Below, ' marks the target network, a periodic copy of Q.)

  (1) a' = argmax_a Q'(next_obs, a)
  (2) y = reward + gamma (1 - terminated) Q'(next_obs, a')
  (3) Q minimises (Q(obs, action) - y)^2
  (4) epsilon = max(1 + (epsilon_min - 1) episode / epsilon_episodes, epsilon_min)
  (5) parameter noise grows by 1% if KL(softmax Q || softmax perturbed Q) < delta, else shrinks,
  (6) where delta = -log(1 - epsilon + epsilon / actions), the KL of epsilon-greedy from greedy

Departures from the paper, which plays Atari: a small dense network with layer normalisation,
normalised observations, Adam with a learning rate that falls to 0, no clipping of rewards or
errors, and an epsilon that falls by episode.

  python dqn.py --env CartPole-v1 --stop-when-solved
"""

import contextlib
import copy
import io
import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal

import filelock
import gymnasium as gym
import numpy as np
import psutil
import torch
import tyro
from torch import Tensor, nn
from tqdm import tqdm

Count = Annotated[int, 1, 1e12]  # a flag's type and its legal range
Scale = Annotated[float, 0, 1e12]


@dataclass
class Args:
    noise: Literal["epsilon", "param"] = "epsilon"  # the kind of exploration
    epsilon_min: Annotated[float, 0, 1] = 0.01  # chance of a random action in the end
    epsilon_episodes: Count = 100  # episodes in which that chance falls from 1 to its floor
    train_frequency: Count = 8  # steps between updates
    target_network_frequency: Count = 100  # steps between copies into the target network
    normalize: bool = True  # scale observations by their mean and deviation in the replay
    gamma: Annotated[float, 0, 1] = 0.99  # discount per step
    learning_rate: Scale = 1e-3  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate in a line, to 0 after the last step
    hidden: Count = 128  # units in each of the two hidden layers
    batch_size: Count = 128  # transitions in each update
    buffer_size: Count = 1_000_000  # transitions kept for replay
    learning_starts: Annotated[int, 0, 1e12] = 1_000  # steps of random actions before learning
    env: Annotated[str, tyro.conf.arg(aliases=["--env-id"])] = "CartPole-v1"  # id or module:id
    seed: Annotated[int, 0, 1e12] = 1  # the same seed gives the same run
    total_timesteps: Count = 200_000  # env steps to train for
    stop_when_solved: bool = False  # stop once 100 episodes average the env's reward threshold
    eval_every: Count = 10_000  # steps between evaluations
    eval_episodes: Count = 5  # episodes in each evaluation
    run_dir: str | None = None  # folder to write or resume; by default a new one under runs/
    evaluate: str | None = None  # evaluate the policy in this run folder, and train nothing
    capture_video: bool = False  # film the episodes of the last evaluation
    track: bool = False  # log to Weights & Biases too
    device: str = "cpu"  # torch device, such as cuda
    threads: Count = 1  # CPU threads for torch
    compile: bool = False  # compile the update: slower to start, then faster; needs a C++ compiler


def mlp(inputs: int, hidden: int, outputs: int, layer_norm: bool = False) -> nn.Sequential:
    norm = [nn.LayerNorm(hidden, elementwise_affine=False)] if layer_norm else []
    layers = [nn.Linear(inputs, hidden), *norm, nn.ReLU(True), nn.Linear(hidden, hidden)]
    return nn.Sequential(*layers, nn.ReLU(True), nn.Linear(hidden, outputs))


def perturb(network: nn.Module, sigma: float) -> Callable[[Tensor], Tensor]:
    for weight in (noisy := copy.deepcopy(network)).parameters():
        weight.data.add_(torch.randn(weight.shape).to(weight), alpha=sigma)
    return noisy.forward


def epsilon_at(episode: int, args: Args) -> float:
    fall = (args.epsilon_min - 1) * episode / args.epsilon_episodes
    return max(1 + fall, args.epsilon_min)  # (4)


class Agent(nn.Module):
    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.args, self.action_size, self.sigma = args, action_size, 0.05
        self.gamma = args.gamma
        self.q = mlp(obs_size, args.hidden, action_size, layer_norm=True)  # tames unseen inputs
        self.target_q = copy.deepcopy(self.q)
        self.obs_mean, self.obs_std = map(nn.Buffer, (torch.zeros(obs_size), torch.ones(obs_size)))
        self.optimizer = Minimizer(self.loss, self.q, args)

    def prepare(self, obs: np.ndarray | Tensor) -> Tensor:
        return (torch.as_tensor(obs).to(self.obs_mean) - self.obs_mean) / self.obs_std

    @torch.inference_mode()
    def act(self, obs: np.ndarray, q: Callable | None = None) -> int:
        return int((q or self.q)(self.prepare(obs)).argmax())

    def value(self, obs: Tensor) -> Tensor:
        return self.q(obs).amax(1, keepdim=True)  # [batch, 1]

    def start_episode(self, episode: int) -> None:
        self.epsilon = epsilon_at(episode, self.args)
        self.perturbed = perturb(self.q, self.sigma) if self.args.noise == "param" else None

    def random_action(self) -> int:
        return int(torch.randint(self.action_size, ()))

    def explore(self, obs: np.ndarray) -> int:
        if self.args.noise == "param":
            return self.act(obs, self.perturbed)
        return self.random_action() if torch.rand(()).item() < self.epsilon else self.act(obs)

    @torch.no_grad()
    def adapt_sigma(self, obs: Tensor) -> None:
        log_policy = self.q(obs).log_softmax(1)
        log_perturbed = perturb(self.q, self.sigma)(obs).log_softmax(1)
        distance = (log_policy.exp() * (log_policy - log_perturbed)).sum(1).mean()
        delta = -math.log(1 - self.epsilon + self.epsilon / self.action_size)  # (6)
        self.sigma *= 1.01 if distance < delta else 1 / 1.01  # (5)

    @torch.no_grad()
    def bellman_target(self, reward: Tensor, next_obs: Tensor, terminated: Tensor) -> Tensor:
        next_values = self.target_q(next_obs)  # [batch, actions]
        next_action = next_values.argmax(1, keepdim=True)  # (1)
        next_value = next_values.gather(1, next_action)
        return reward + self.gamma * (1 - terminated) * next_value  # (2) [batch, 1]

    def loss(self, obs: Tensor, action: Tensor, *outcome: Tensor) -> Tensor:
        value = self.q(obs).gather(1, action.long())
        return nn.functional.mse_loss(value, self.bellman_target(*outcome))  # (3)

    def update(self, step: int, buffer: "ReplayBuffer") -> dict[str, float]:
        losses = {}
        if self.args.normalize and (age := step - self.args.learning_starts + 49) % 50 == 0:
            obs = buffer.sample(step)[0]
            self.obs_mean.lerp_(obs.mean(0), 50 / age)  # averages learning steps 1, 51, 101, ...
            # The floor keeps an input that is nearly constant from being blown up.
            self.obs_std.lerp_((obs - self.obs_mean).square().mean(0).sqrt().clamp(0.05), 50 / age)
        if step % self.args.train_frequency == 0:
            obs, action, reward, next_obs, terminated = buffer.sample(step)  # each [batch, width]
            obs, outcome = self.prepare(obs), (reward, self.prepare(next_obs), terminated)
            losses["losses/td_loss"] = self.optimizer.descend(step, obs, action, *outcome)
        if step % self.args.target_network_frequency == 0:
            self.target_q.load_state_dict(self.q.state_dict())
        if self.args.noise == "param" and step % 50 == 0:
            self.adapt_sigma(self.prepare(buffer.sample(step)[0]))
        return losses


def train(args: Args) -> Agent:
    """Train, or go on from the checkpoint in args.run_dir, and return the agent."""
    env, eval_env = make_env(args), make_env(args, evaluation=True)
    agent = make_agent(eval_env, run := Run(args, env.spec))
    if run.over:
        return agent
    buffer, ended = ReplayBuffer(len(agent.obs_mean), 1, args), True
    resume(run, agent, buffer)
    while not run.over:
        if ended:
            obs, rewards = env.reset(seed=int(torch.randint(2**31, ())))[0], []
            agent.start_episode(len(run.returns))
        learning = run.step >= args.learning_starts
        action = agent.explore(obs) if learning else agent.random_action()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rewards.append(float(reward))
        noise = agent.sigma if args.noise == "param" else agent.epsilon
        count_step(run, rewards, next_obs, ended := terminated or truncated, noise)
        buffer.add(run.step, obs, action, reward, next_obs, terminated)  # a time limit is no end
        obs = next_obs
        if learning:
            run.losses |= agent.update(run.step, buffer)
        if run.over or run.step % args.eval_every == 0:
            run.log(evaluate(agent, eval_env, run))
            run.write("policy.pt", lambda path: torch.save(agent.state_dict(), path))
        if run.over or (ended and run.step % args.eval_every < len(rewards)):
            save_checkpoint(run, agent, buffer)  # between episodes, as an env cannot be saved
    run.finish()
    return agent


# ======================== The algorithm ends here. The rest is plumbing. ========================
SCRIPT = Path(globals().get("__file__", "notebook")).stem
FREE_FLAGS = ["run_dir", "evaluate", "track", "device", "threads", "compile"]  # on resuming


@contextlib.contextmanager
def explained(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        sys.exit(" ".join(f"{message} ({type(error).__name__}: {error})".split()))


class Minimizer(torch.optim.Adam):  # for one loss; --compile makes a graph of it and its gradient
    def __init__(self, loss: Callable, network: nn.Module, args: Args) -> None:
        self.loss, self.weights, self.args = loss, [*network.parameters()], args
        super().__init__(self.weights, args.learning_rate, fused=True)
        self.derive = torch.compile(self.gradient) if args.compile else self.gradient

    def gradient(self, *inputs: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        return (loss := self.loss(*inputs)).detach(), torch.autograd.grad(loss, self.weights)

    def descend(self, step: int, *inputs: Tensor) -> float:
        loss, gradients = self.derive(*inputs)
        if not np.isfinite(float(loss)):
            sys.exit(f"the loss is {loss} at step {step}; lower --learning-rate or the rewards")
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = gradient.contiguous()
        fall = (step - 1) / self.args.total_timesteps if self.args.anneal_lr else 0
        self.param_groups[0]["lr"] = self.args.learning_rate * (1 - fall)
        self.step()
        return float(loss)


class ReplayBuffer:
    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        self.args, self.widths = args, [obs_size, action_size, 1, obs_size, 1]
        shape = min(args.buffer_size, args.total_timesteps), sum(self.widths)
        if (size := 4 * math.prod(shape)) > psutil.virtual_memory().total:
            sys.exit(f"a replay buffer of {size / 1e9:.0f} GB exceeds memory; lower --buffer-size")
        self.rows = np.empty(shape, np.float32)

    def add(self, step: int, *transition: Any) -> None:
        self.rows[(step - 1) % len(self.rows)] = np.concatenate(transition, axis=None)

    def sample(self, step: int) -> tuple[Tensor, ...]:
        index = torch.randint(min(step, len(self.rows)), [self.args.batch_size]).numpy()
        return torch.from_numpy(self.rows[index]).to(self.args.device).split(self.widths, 1)


def make_agent(env: Any, run: "Run") -> Agent:
    torch.set_num_threads(run.args.threads)
    torch.manual_seed(run.args.seed)
    agent = Agent(env.observation_space.shape[0], gym.spaces.flatdim(env.action_space), run.args)
    with explained(f"cannot use --device {run.args.device}; try --device cpu"):
        agent.to(run.args.device)
    if run.args.compile:
        torch._dynamo.config.trace_autograd_ops = torch._inductor.config.cpp_wrapper = True
        with explained("cannot compile; install a C++ compiler or drop --compile"):
            torch._inductor.cpp_builder.get_cpp_compiler()
    if run.over:  # finished earlier, or named by --evaluate
        with explained(f"no usable policy in {run.folder}; train it as far as an evaluation"):
            agent.load_state_dict(agent._buffers | torch.load(run.folder / "policy.pt", "cpu"))
        print(json.dumps(evaluate(agent, env, run)) if run.args.evaluate else "Already finished.")
    return agent


def save_checkpoint(run: "Run", agent: Agent, buffer: ReplayBuffer) -> None:
    state = {"agent": agent.state_dict(), "sigma": agent.sigma, "random": torch.get_rng_state()}
    state["adam"] = {k: v.state_dict() for k, v in vars(agent).items() if isinstance(v, Minimizer)}
    state["run"] = {k: vars(run)[k] for k in ("step", "over", "returns", "losses", "summary")}
    state |= {"log_size": run.log_size, "replay": torch.from_numpy(buffer.rows[: run.step])}
    run.write("checkpoint.pt", lambda path: torch.save(state, path))


def resume(run: "Run", agent: Agent, buffer: ReplayBuffer) -> None:
    if (path := run.folder / "checkpoint.pt").exists():
        with explained(f"cannot resume from {path}; delete it to start again"):
            rows = (state := torch.load(path, "cpu", mmap=True))["replay"]  # narrower if old
            agent.load_state_dict(agent._buffers | state["agent"])  # older runs lack some buffers
        for name, moments in state["adam"].items():
            getattr(agent, name).load_state_dict(copy.deepcopy(moments))  # off the mapped file
        vars(run).update(state["run"], log_size=state["log_size"])
        agent.sigma, buffer.rows[: run.step, : rows.shape[1]] = state["sigma"], rows.numpy()
        torch.set_rng_state(state["random"])
    run.start()


def evaluate(agent: Agent, env: gym.Env, run: "Run") -> dict[str, Any]:
    if film := run.args.capture_video and run.over:
        env = gym.wrappers.RecordVideo(env, f"{run.folder}/videos", lambda _: True, None, run.limit)
    gamma, scores, pairs = float(agent.gamma), [], []
    # A return that is cut off looks like overestimation, so play on until gamma^tail is 1%.
    tail = int(np.ceil(np.log(0.01) / np.log(np.clip(gamma, 1e-9, 1 - 1e-9))))
    for n in range(1000 * run.args.seed, 1000 * run.args.seed + run.args.eval_episodes):
        states, rewards, terminated, truncated = [env.reset(seed=n)[0]], list[float](), False, False
        while not (terminated or truncated) and len(rewards) < run.limit + min(tail, 5_000):
            obs, reward, terminated, truncated, _ = env.step(agent.act(states[-1]))
            states.append(obs)
            rewards.append(float(reward))
        scores.append(sum(rewards[: run.limit]))
        usable = run.limit if terminated else np.clip(len(rewards) + 1 - tail, 0, run.limit)
        returns = [*accumulate(rewards[::-1], lambda later, now: now + gamma * later)][::-1]
        values = agent.value(agent.prepare(np.array(states[:-1]))).tolist()
        pairs.append(np.column_stack([values, returns])[:usable])
    if film:
        env.close()
    predicted, true = np.vstack(pairs).mean(0).tolist() if all(map(len, pairs)) else (None, None)
    result = {"eval/return": sum(scores) / len(scores), "eval/q_predicted": predicted}
    return result | {"eval/q_true": true, "eval/bias": None if true is None else predicted - true}


def adapt_spaces(env: gym.Env) -> gym.Env:
    env, space = gym.wrappers.FlattenObservation(env), env.action_space
    if not isinstance(space, gym.spaces.Discrete):
        sys.exit(f"the actions are {space}; use Discrete actions, or td3.py for a Box")
    start, from_zero = int(space.start), gym.spaces.Discrete(space.n)
    return gym.wrappers.TransformAction(env, lambda action: start + action, from_zero)


def make_env(args: Args, evaluation: bool = False) -> gym.Env:
    sys.path.append("")  # so that --env my_module:MyEnv-v0 looks in the current folder
    module = "pybullet_envs_gymnasium:" if re.fullmatch(r"\w+BulletEnv-v0", args.env) else ""
    film: dict = {"render_mode": "rgb_array"} if evaluation and args.capture_video else {}
    with explained(f"cannot use --env {args.env}; mend it, pip install it, or give module:id"):
        env = gym.make(module + args.env, -1 if evaluation else None, True, **film)  # -1: no limit
        obs = (env := adapt_spaces(env)).reset(seed=0)[0]  # also spends Bullet's odd first episode
        assert obs.shape == env.observation_space.shape, "an observation has the wrong shape"
        assert not np.array(env.step(0 * env.action_space.sample())[1]).ndim, "reward is an array"
        assert not film or __import__("moviepy").ImageClip(env.render())  # fail before training
    return env


class Run:  # a run folder, with its log, its progress bar and its W&B run
    def __init__(self, args: Args, spec: Any) -> None:
        stamp, libraries = f"{time.time_ns():x}", {"gymnasium", "numpy", "torch"} & {*sys.modules}
        name = re.sub(r"[^\w-]", "-", f"{SCRIPT}-{args.env}-{args.seed}-{stamp}")
        self.folder = Path(args.evaluate or args.run_dir or f"runs/{name}").expanduser()
        self.config: dict = {"format": 1, "script": SCRIPT, "id": stamp, "args": asdict(args)}
        self.config["versions"] = {name: sys.modules[name].__version__ for name in libraries}
        self.config = read_config(self.folder) if any(self.folder.glob("[!.]*")) else self.config
        free = FREE_FLAGS + ["seed", "eval_episodes", "capture_video"] * bool(args.evaluate)
        for field in fields(args):
            value, saved = getattr(args, field.name), self.config["args"].get(field.name)
            flag, span = field.name.replace("_", "-"), getattr(field.type, "__metadata__", [])
            if span[1:] and isinstance(value, int | float) and not span[0] <= value <= span[1]:
                sys.exit(f"--{flag} is {value}; give a number from {span[0]} to {span[1]:g}")
            if value != saved and field.name not in free:
                sys.exit(f"{self.folder} has --{flag} {saved}; keep that, or name a new folder")
        self.args, self.over = args, bool(args.evaluate) or (self.folder / "summary.json").exists()
        self.limit, self.threshold = spec.max_episode_steps or 10_000, spec.reward_threshold
        self.step, self.log_size, self.returns, self.losses = 0, 0, list[float](), dict[str, Any]()
        self.summary: dict = {"solved_episode": None, "wall_seconds": 0}

    def start(self) -> None:
        if self.args.track:
            with explained("cannot --track; pip install wandb and log in, or work offline"):
                self.wandb, name, flags = __import__("wandb"), self.folder.name, asdict(self.args)
                self.wandb.init(id=self.config["id"], name=name, config=flags, resume="allow")
            self.wandb.define_metric("*", step_metric="global_step")
        with explained(f"{self.folder} is in use or cannot be written; name another --run-dir"):
            self.lock = filelock.FileLock(self.folder / ".lock", 0, is_singleton=True).acquire()
        self.write("config.json", lambda path: path.write_text(json.dumps(self.config, indent=2)))
        print(f"Run folder: {self.folder}")
        self.started = time.perf_counter() - self.summary["wall_seconds"]
        self.bar = tqdm(total=self.args.total_timesteps, initial=self.step, disable=None)

    def write(self, name: str, save: Callable[[Path], Any]) -> None:
        save(draft := self.folder / f".draft-{name}")
        draft.replace(self.folder / name)  # a kill leaves the old file or the new, never a part

    def log(self, values: dict[str, Any]) -> None:
        self.summary["wall_seconds"] = seconds = time.perf_counter() - self.started
        row = {"global_step": self.step, **values, "charts/SPS": round(self.step / seconds, 1)}
        problem = f"cannot log step {self.step}; mend the env or free the disk"
        with explained(problem), open(self.folder / "metrics.jsonl", "ab") as file:
            file.truncate(self.log_size)  # drops what a killed run wrote after its checkpoint
            self.log_size += file.write(json.dumps(row, allow_nan=False).encode() + b"\n")
        self.bar.update(self.step - self.bar.n)
        if self.args.track:
            self.wandb.log(row)
        if "eval/return" in row or "eval/bias" in row:
            self.summary |= {"global_step": self.step, **values}
            tqdm.write("  ".join(f"{k} {round(v, 2)}" for k, v in row.items() if v is not None))

    def finish(self) -> None:
        self.bar.close()
        if self.args.track:
            self.wandb.log({p.stem: self.wandb.Video(str(p)) for p in self.folder.glob("videos/*")})
            self.wandb.finish()
        self.write("summary.json", lambda path: path.write_text(json.dumps(self.summary)))


def count_step(run: Run, rewards: list[float], obs: np.ndarray, ended: bool, noise: float) -> None:
    run.step, run.over = run.step + 1, run.step + 1 == run.args.total_timesteps
    if not np.isfinite(rewards[-1] + float(obs.dot(obs))):
        sys.exit(f"NaN or infinite reward or observation at step {run.step}; mend the env")
    if ended:
        run.returns.append(sum(rewards))
        row = {"charts/episodic_return": sum(rewards), "charts/episodic_length": len(rewards)}
        run.log(row | {"charts/noise_scale": noise} | run.losses)
        mean = sum(run.returns[-100:]) / min(100, len(run.returns))
        if len(run.returns) >= 100 and run.threshold is not None and mean >= run.threshold:
            run.summary["solved_episode"] = run.summary["solved_episode"] or len(run.returns)
            run.over |= run.args.stop_when_solved
        run.bar.set_postfix_str(f"return {mean:.1f}", refresh=False)


def read_config(folder: Path | str) -> dict:
    with explained(f"{folder} holds no run of {SCRIPT}.py; name another folder"):
        config = json.loads(Path(folder, "config.json").expanduser().read_text())
        assert (config["script"], config["format"]) == (SCRIPT, 1), f"it is {config['script']}'s"
    off = {field.name: getattr(field.type, "__metadata__", [False])[0] for field in fields(Args)}
    return config | {"args": off | config["args"]}  # a flag newer than the run was off: its lowest


def main() -> None:
    words: list[str] = []
    for word in sys.argv[1:]:  # tyro alone would reject --flag=True, and 1e6 for a count
        words += word.split("=", 1) if word.startswith("--") else [word]
        flag, value = ["", *words][-2:]
        kind = type(getattr(Args, flag[2:].replace("-", "_"), None))
        if kind is bool and value.lower() in ("true", "false"):
            words[-2:] = [flag if value.lower() == "true" else f"--no-{flag[2:]}"]
        if kind is int and re.fullmatch(r"\d+(\.\d*)?([eE]\+?\d+)?", value):
            words[-1] = f"{float(value):.15g}"
    saved = read_config(words[words.index("--evaluate") + 1]) if "--evaluate" in words[:-1] else {}
    kept = saved.get("args", {}).keys() - {*FREE_FLAGS, "capture_video"}
    try:
        with contextlib.redirect_stderr(io.StringIO()) as box:
            args = tyro.cli(Args, args=words, default=Args(**{k: saved["args"][k] for k in kept}))
    except SystemExit as stop:
        sys.exit(stop.code and " ".join(re.sub("[─│╭╮╰╯]", " ", box.getvalue()).split()))
    if args.evaluate and (args.run_dir or args.track or getattr(args, "compile", False)):
        sys.exit("--evaluate trains and logs nothing; drop --run-dir, --track and --compile")
    train(args)


if __name__ == "__main__":
    main()
