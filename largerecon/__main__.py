from largerecon.cli import console

raise SystemExit(console())
