"""The optimizer side: what stands behind each weight, the plan of a step, and checkpoints."""
