"""Old-school GAN style: netG and netD, several critic updates per batch, fixed noise, and no seed at all."""

import argparse
import math
import os

import torch
import torch.nn as nn
import torch.utils.data
from torch.nn.utils import spectral_norm

parser = argparse.ArgumentParser()
parser.add_argument("--out", default="samples", help="where to put the results")
parser.add_argument("--niter", type=int, default=2, help="number of epochs")
parser.add_argument("--nz", type=int, default=4, help="latent size")
parser.add_argument("--n_critic", type=int, default=3, help="D updates per G update")
parser.add_argument("--sample_every", type=int, default=4)
args = parser.parse_args()
os.makedirs(args.out, exist_ok=True)

device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

# points on a wobbly ring
theta = torch.linspace(0, 2 * math.pi, 40)
ring = torch.stack([theta.cos(), theta.sin()], 1) * (1 + 0.1 * torch.sin(5 * theta))[:, None]
dataloader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(ring), batch_size=8, shuffle=True)


def init_weights(m):
    if isinstance(m, nn.Linear):
        nn.init.xavier_normal_(m.weight)
        nn.init.zeros_(m.bias)


netG = nn.Sequential(nn.Linear(args.nz, 16), nn.BatchNorm1d(16), nn.ReLU(True), nn.Linear(16, 2)).to(device)
netG.apply(init_weights)
netD = nn.Sequential(spectral_norm(nn.Linear(2, 16)), nn.LeakyReLU(0.2), spectral_norm(nn.Linear(16, 1))).to(device)

optimizerG = torch.optim.Adam(netG.parameters(), lr=1e-3, betas=(0.5, 0.999))
optimizerD = torch.optim.Adam(netD.parameters(), lr=4e-3, betas=(0.5, 0.999))

fixed_noise = torch.randn(6, args.nz, device=device)
G_losses = []
D_losses = []
sample_list = []
iters = 0
d_iters = 0

for epoch in range(args.niter):
    for i, data in enumerate(dataloader, 0):
        real = data[0].to(device)
        b_size = real.size(0)

        # ---- critic, hinge loss ----
        netD.requires_grad_(True)
        for _ in range(args.n_critic):
            netD.zero_grad()
            fake = netG(torch.randn(b_size, args.nz, device=device)).detach()
            errD = torch.relu(1 - netD(real)).mean() + torch.relu(1 + netD(fake)).mean()
            errD.backward()
            optimizerD.step()
            d_iters += 1

        # ---- generator ----
        netD.requires_grad_(False)
        netG.zero_grad()
        errG = -netD(netG(torch.randn(b_size, args.nz, device=device))).mean()
        errG.backward()
        optimizerG.step()

        G_losses.append(errG.item())
        D_losses.append(errD.item())
        print(f"[{epoch}/{args.niter}][{i}/{len(dataloader)}] errD {errD.item():.4f} errG {errG.item():.4f}")

        if iters % args.sample_every == 0:
            with torch.no_grad():
                sample_list.append(netG(fixed_noise).cpu())
        iters += 1

results = {
    "netG": dict(netG.state_dict()),
    "netD": dict(netD.state_dict()),
    "G_losses": G_losses,
    "D_losses": D_losses,
    "fixed_noise": fixed_noise,
    "samples": sample_list,
    "iters": iters,
    "d_iters": d_iters,
}
torch.save(results, os.path.join(args.out, "result.pt"))
