"""The architectures, one in each file, and what they share: model files, cards and inference on tiles."""

# Each class is named and not imported, so that the command can list its choices without importing torch.
ARCHITECTURES = {
    "general": "largerecon.networks.general:GeneralNetwork",
    "fast": "largerecon.networks.fast:FastNetwork",
    "paper": "largerecon.networks.paper:PaperNetwork",
}
