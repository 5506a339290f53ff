"""The learners and the envs of compare_tabular.py."""
