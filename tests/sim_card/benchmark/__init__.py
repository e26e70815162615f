"""Full-size deployments that fail as typed, rescued on the real vLLM and a simulated card."""
