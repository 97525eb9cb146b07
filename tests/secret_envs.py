"""An env and a wrapper that work only with the right secrets."""

import gymnasium

from hint_envs import Hint

KEY, PASSWORD, TOKEN = "k3y-0f-the-service", "hunter2!", "t0ken-of-the-wrapper"
URL = f"postgres://me:{PASSWORD}@db.invalid/prices"


class Service(Hint):
    def __init__(self, api_key, source, key="reward", max_tokens=5):
        super().__init__()
        if (api_key, source) != (KEY, {"urls": [URL]}):
            raise PermissionError(f"{source} refuses {api_key}")


class Dropping(Service):
    def step(self, action):
        raise ConnectionError(f"lost {URL} with {KEY}")


class LoggedIn(gymnasium.Wrapper):
    def __init__(self, env, token):
        super().__init__(env)
        assert token == TOKEN


gymnasium.register("Service-v0", Service)
