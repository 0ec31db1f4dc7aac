import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from sb3_paper_algos import InputError
from tests.small_models import RandomEnv, make_small_model


@pytest.mark.parametrize("wrapper", [NormalizeObservation, NormalizeReward])
@pytest.mark.parametrize(("algo", "settings"), [("a3c", {"n_workers": 2}), ("gorila", {"n_workers": 2}), ("mfec", {})])
def test_gymnasium_normalizer_is_rejected_unless_frozen(algo, settings, wrapper):
    env = wrapper(RandomEnv())
    with pytest.raises(InputError, match=wrapper.__name__):
        make_small_model(algo, env, **settings)
    env.update_running_mean = False
    assert make_small_model(algo, env, **settings).n_envs == 1
