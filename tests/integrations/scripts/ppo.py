"""Single-file RL style: PPO on a toy corridor, with preallocated rollout buffers and everything under the guard."""

import argparse
import os
import random
import time

import numpy as np
import torch
import torch.nn as nn
from torch.distributions import Categorical


class WindyCorridor:
    """Walk to the right end. Now and then the wind turns a move around."""

    def __init__(self, seed, length=4, time_limit=7):
        self.np_random = np.random.default_rng(seed)
        self.length = length
        self.time_limit = time_limit

    def _obs(self):
        return np.array([self.pos / self.length, self.t / self.time_limit], dtype=np.float32)

    def reset(self):
        self.pos = int(self.np_random.integers(2))
        self.t = 0
        return self._obs()

    def step(self, action):
        move = 1 if action == 1 else -1
        if self.np_random.random() < 0.1:
            move = -move
        self.pos = max(0, self.pos + move)
        self.t += 1
        won = self.pos == self.length
        return self._obs(), 1.0 if won else -0.05, won or self.t == self.time_limit


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 16), nn.Tanh())
        self.pi = nn.Linear(16, 2)
        self.v = nn.Linear(16, 1)

    def forward(self, obs):
        h = self.body(obs)
        return Categorical(logits=self.pi(h)), self.v(h).squeeze(-1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="runs")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--num-iterations", type=int, default=3)
    parser.add_argument("--num-steps", type=int, default=12)
    parser.add_argument("--update-epochs", type=int, default=2)
    parser.add_argument("--minibatch-size", type=int, default=6)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--gamma", type=float, default=0.99)
    parser.add_argument("--lam", type=float, default=0.95)
    parser.add_argument("--clip", type=float, default=0.2)
    args = parser.parse_args()
    os.makedirs(args.out, exist_ok=True)

    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)

    env = WindyCorridor(args.seed)
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), lr=args.lr, eps=1e-5)

    obs_buf = torch.zeros(args.num_steps, 2)
    act_buf = torch.zeros(args.num_steps, dtype=torch.long)
    logp_buf, rew_buf, done_buf, val_buf = (torch.zeros(args.num_steps) for _ in range(4))

    global_step, num_updates, ep_return = 0, 0, 0.0
    episode_returns, stats = [], []
    obs = torch.from_numpy(env.reset())
    start_time = time.time()

    for iteration in range(args.num_iterations):
        optimizer.param_groups[0]["lr"] = args.lr * (1 - iteration / args.num_iterations)

        # collect a rollout
        for t in range(args.num_steps):
            global_step += 1
            with torch.no_grad():
                pi, value = agent(obs)
                action = pi.sample()
            obs_buf[t], act_buf[t], logp_buf[t], val_buf[t] = obs, action, pi.log_prob(action), value
            next_obs, reward, done = env.step(action.item())
            rew_buf[t], done_buf[t] = reward, float(done)
            ep_return += reward
            if done:
                episode_returns.append(ep_return)
                ep_return = 0.0
                next_obs = env.reset()
            obs = torch.from_numpy(next_obs)

        # generalized advantage estimation
        with torch.no_grad():
            next_value = agent(obs)[1]
        adv = torch.zeros(args.num_steps)
        gae = 0.0
        for t in reversed(range(args.num_steps)):
            discount = args.gamma * (1 - done_buf[t])
            gae = rew_buf[t] + discount * next_value - val_buf[t] + discount * args.lam * gae
            adv[t], next_value = gae, val_buf[t]
        returns = adv + val_buf
        adv = (adv - adv.mean()) / (adv.std() + 1e-8)

        # update
        inds = np.arange(args.num_steps)
        kls = []
        for _epoch in range(args.update_epochs):
            np.random.shuffle(inds)
            for start in range(0, args.num_steps, args.minibatch_size):
                mb = inds[start : start + args.minibatch_size]
                pi, value = agent(obs_buf[mb])
                log_ratio = pi.log_prob(act_buf[mb]) - logp_buf[mb]
                ratio = log_ratio.exp()
                pg_loss = -torch.min(ratio * adv[mb], ratio.clamp(1 - args.clip, 1 + args.clip) * adv[mb]).mean()
                v_loss = (value - returns[mb]).pow(2).mean()
                loss = pg_loss + 0.5 * v_loss - 0.01 * pi.entropy().mean()

                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
                optimizer.step()
                num_updates += 1
                kls.append(-log_ratio.mean().item())

        stats.append({"pg_loss": pg_loss.item(), "v_loss": v_loss.item(), "approx_kl": float(np.mean(kls))})
        print(f"global_step={global_step} SPS={int(global_step / (time.time() - start_time))} {stats[-1]}")

    results = {
        "weights": dict(agent.state_dict()),
        "global_step": global_step,
        "num_updates": num_updates,
        "episode_returns": episode_returns,
        "stats": stats,
    }
    torch.save(results, os.path.join(args.out, "result.pt"))
