"""The device envs that come with evopuffer."""
