"""Traces a user's score and mask, and turns them into code for the CPU and for GPUs."""
