"""Starts a server: everything that can be refused is checked before the weights are loaded."""

from laguna_cli.serve.link import offered
from laguna_cli.serve.server import Policy, Server, stopped_by_signals
from laguna_cli.serve.sockets import listen, url_of
from laguna_cli.startup import announce, prepare, start
from laguna_core.errors import UsageError
from laguna_core.settings import Settings


def launch(host: str, port: int, settings: Settings, policy: Policy) -> None:
    with listen(host, port, policy.api_key, policy.limits) as listener:
        setup, url = prepare(settings), url_of(listener)
        if policy.choices.think and not setup.codec.can_think:
            raise UsageError(f"{setup.name} has no thinking mode. Leave out --think, or use a Laguna model.")
        announce(setup)
        server = Server(start(setup), listener, policy)
        with stopped_by_signals(server), offered(server, url):
            server.reporter.say(f"Serving {setup.name} at {url} (OpenAI clients: {url}/v1). Ctrl-C stops it.")
            if not setup.codec.can_call_tools:
                server.reporter.say(f"{setup.name} cannot call tools, so most coding agents cannot use it.")
            server.run()
