from stable_baselines3 import DQN

from sb3_paper_algos.base.run_metadata import RunMetadata, get_run_metadata, set_run_metadata

METADATA = RunMetadata("dqn", "CartPole-v1", {"epsilon": 0.05}, None, {"frame_stack": 2})


def test_metadata_of_sb3_model_survives_load(tmp_path):
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=1)
    set_run_metadata(model, METADATA, n_timesteps=100)
    model.save(tmp_path / "model")
    loaded = DQN.load(tmp_path / "model")
    assert (get_run_metadata(loaded), loaded.n_timesteps) == (METADATA, 100)


def test_metadata_of_sb3_model_is_read_from_format_1_attributes():
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=1)
    model.origin = {name: value for name, value in METADATA._asdict().items() if name != "trust"}
    model.origin_is_trusted = True
    assert get_run_metadata(model) == METADATA._replace(trust=True)
