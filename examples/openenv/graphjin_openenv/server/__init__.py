"""The OpenEnv server, in front of one GraphJin server."""
