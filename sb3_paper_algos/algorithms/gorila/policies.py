"""DQN's policies, with the server's AdaGrad as the default optimizer."""

from stable_baselines3.common.torch_layers import CombinedExtractor

from sb3_paper_algos.algorithms.dqn.policies import DQNPolicy
from sb3_paper_algos.networks.torsos import NatureTorso
from sb3_paper_algos.optim.optimizers import AdaGrad


class MlpPolicy(DQNPolicy):
    default_optimizer = AdaGrad


class CnnPolicy(MlpPolicy):
    default_extractor = NatureTorso


class MultiInputPolicy(MlpPolicy):
    default_extractor = CombinedExtractor
