paper:
  summary: the paper's agent from pixels (its replay takes 37 GB; lower buffer_size to fit)
  in_the_paper: true
  sources:
    env_wrapper: {source: paper, note: "section 4: the renderings of one step, as nine maps"}
    policy: {source: paper, note: "section 7: three convolutions of 32 filters, then 200 and 200 units"}
    batch_size: {source: paper, unit: transitions, note: section 7}
    batch_norm: {source: ours, note: not stated for pixels}
    action_repeat: {source: paper, unit: env steps per step, note: section 4}
    screen_size: {source: paper, unit: pixels, note: section 4}
    follow: {source: ours}
  departures:
    - the default kernels, strides and padding are our choice, and do not give the paper's 430,000 parameters

HalfCheetah-v5: &pixels
  env_wrapper:
    - sb3_paper_algos.RenderedPixels
  policy: CnnPolicy
  n_timesteps: 2_500_000
  actor_learning_rate: 0.0001
  critic_learning_rate: 0.001
  decay_form: decoupled
  buffer_size: 1_000_000
  batch_size: 16
  batch_norm: false
Ant-v5: *pixels
Hopper-v5: *pixels
Humanoid-v5: *pixels
HumanoidStandup-v5: *pixels
InvertedDoublePendulum-v5: *pixels
InvertedPendulum-v5: *pixels
Pusher-v5: *pixels
Reacher-v5: *pixels
Swimmer-v5: *pixels
Walker2d-v5: *pixels
Pendulum-v1: *pixels
default: *pixels
