import torch as th

from sb3_paper_algos import evaluate, make


def test_compiled_policy_score_equals_eager_score():
    model = make("dqn2015", "CartPole-v1", seed=0, buffer_size=100)
    expected = evaluate(model, episodes=2, epsilon=0.0)
    model.policy = th.compile(model.policy, backend="eager")
    assert evaluate(model, episodes=2, epsilon=0.0) == expected
