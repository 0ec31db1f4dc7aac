"""Former names of the classes and functions that a stored pickle or config can refer to.

The classes in ``networks.torsos``, ``optim.optimizers``, ``exploration.noise`` and ``replay`` must keep their modules
and names: SB3's algorithms and ``policy.save`` pickle them too, and SB3 loads those files without this table.
"""

import pickle
from typing import Any

_PREFIX = "sb3_paper_algos."
# The name in format 1 -> the current name.
MOVED_NAMES = {
    "algorithms.mfec.embeddings.Identity": "algorithms.mfec.embeddings.IdentityEmbedding",
    "algorithms.mfec.policies.TableBank": "algorithms.mfec.policies.EpisodicMemoryList",
    "base.policy.ValuePolicy": "base.policy.QValuePolicy",
    "base.policy.EpsilonGreedyPrediction": "base.policy.EpsilonGreedyMixin",
    "envs.vector.LeanVecEnv": "envs.vec_env.ShallowCopyVecEnv",
    "equations.policy_gradient.softmax_policy": "equations.policy_gradient.compute_softmax_log_prob_and_entropy",
    "equations.policy_gradient.gaussian_policy": "equations.policy_gradient.compute_gaussian_log_prob_and_entropy",
    "equations.successor.map_of": "equations.successor.gather_successor_features",
    "equations.td.value_of": "equations.td.gather_action_values",
    "experiments.checkpointer.Checkpointer": "callbacks.checkpointer.Checkpointer",
    "experiments.mazes.RewardChange": "callbacks.dsr_experiments.RewardChange",
    "experiments.mazes.Subgoals": "callbacks.dsr_experiments.Subgoals",
    "exploration.greedy.epsilon_greedy": "exploration.greedy.select_epsilon_greedy",
    "exploration.greedy.random_argmax": "exploration.greedy.sample_argmax",
    "exploration.schedules.linear_decay": "exploration.schedules.compute_linear_decay",
    "exploration.schedules.crossed_multiple": "exploration.schedules.has_crossed_multiple",
    "networks.actor_critic.Actor": "algorithms.ddpg.networks.Actor",
    "networks.actor_critic.Critic": "algorithms.ddpg.networks.Critic",
    "networks.inputs.preprocess": "networks.preprocessing.preprocess_observation",
    "networks.inputs.FeatureNetwork": "networks.preprocessing.FeatureNetwork",
    "networks.layers.activation": "networks.layers.create_activation",
    "networks.layers.hidden_layers": "networks.layers.create_hidden_layers",
    "networks.layers.small_uniform": "networks.layers.init_small_uniform",
    "networks.policy_value.Trunk": "algorithms.asynchronous.networks.Trunk",
    "networks.policy_value.PolicyValueNetwork": "algorithms.asynchronous.networks.PolicyValueNetwork",
    "networks.policy_value.mean_and_variance": "algorithms.asynchronous.networks.compute_mean_and_variance",
    "networks.successor.dense": "algorithms.dsr.networks.create_mlp",
    "networks.successor.picture_decoder": "algorithms.dsr.networks.create_image_decoder",
    "networks.successor.SuccessorHeads": "algorithms.dsr.networks.SuccessorHeads",
    "networks.successor.SuccessorNetwork": "algorithms.dsr.networks.SuccessorNetwork",
    "networks.vae.VAE": "algorithms.mfec.vae.VAE",
    "observations.each_part": "observations.map_obs",
    "observations.parts_of": "observations.get_obs_leaves",
    "observations.batch_length": "observations.get_batch_size",
    "observations.room_for": "observations.allocate_like",
    "observations.copy_into": "observations.copy_obs",
    "optim.optimizers.SinglePassOptimizer": "optim.optimizers.FusedOptimizer",
}


def get_current_name(dotted_name: str) -> str:
    """Return the current ``module.name`` for ``dotted_name``, which is ``dotted_name`` itself unless it has moved."""
    if dotted_name.startswith(_PREFIX) and (name := MOVED_NAMES.get(dotted_name.removeprefix(_PREFIX))):
        return _PREFIX + name
    return dotted_name


class Unpickler(pickle.Unpickler):
    """An unpickler that resolves the former names in ``MOVED_NAMES``."""

    def find_class(self, module: str, name: str) -> Any:
        outer_name, dot, nested_name = name.partition(".")
        module, _, outer_name = get_current_name(f"{module}.{outer_name}").rpartition(".")
        return super().find_class(module, outer_name + dot + nested_name)
