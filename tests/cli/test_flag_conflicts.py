import pytest

TRAIN_COMMAND = ["train", "--algo", "dqn2015", "--env", "CartPole-v1"]
COMMANDS = [TRAIN_COMMAND, ["tune", *TRAIN_COMMAND[1:], "--n-trials", 1], ["reproduce", "classic", "--dry-run"]]
CONFLICTS = [
    (["-n", 10], "n_timesteps:20"),
    (["--device", "cpu"], "device:auto"),
    (["--env-kwargs", "max_episode_steps:5"], "env_kwargs.max_episode_steps:6"),
]


@pytest.mark.parametrize(
    ("command", "flag", "assignment"),
    [
        (TRAIN_COMMAND, ["--seed", 0], "seed:1"),
        *((command, *conflict) for command in COMMANDS for conflict in CONFLICTS),
    ],
)
def test_flag_that_contradicts_params_is_rejected(cli, tmp_path, command, flag, assignment):
    code, _, error = cli(*command, *flag, "-params", assignment, "-f", tmp_path)
    assert code != 0 and f"{assignment.partition(':')[0]} is given twice" in error
    assert not list(tmp_path.iterdir())
