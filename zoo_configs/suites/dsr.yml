summary: Kulkarni et al. 2016, learning the mazes beside DQN, adapting to a changed reward, and finding subgoals
seeds: 5
entries:
  - {algo: dsr, envs: [PaperMaze-Small-v0], params: {callback: sb3_paper_algos.RewardChange}}
  - {algo: dqn2015, envs: [PaperMaze-Small-v0], params: {callback: sb3_paper_algos.RewardChange}}
  - {algo: dsr, envs: [PaperMaze-Medium-v0]}
  - {algo: dqn2015, envs: [PaperMaze-Medium-v0]}
  - {algo: dsr, preset: pixels, envs: [PaperMaze-Small-v0]}
  - {algo: dsr, envs: [PaperMaze-Rooms-v0], params: {callback: sb3_paper_algos.Subgoals}}
