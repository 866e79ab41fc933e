"""The one exception for input that gtvnode will not work on."""


class RefusedInput(Exception):
    """The message is one line that tells a physicist what to fix. It holds no patient name or ID."""
