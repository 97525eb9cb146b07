"""Stepping batch envs, in this process or in workers."""
