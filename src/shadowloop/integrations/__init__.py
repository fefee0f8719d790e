"""One folder for each agent framework.

`attach` records its runs, and `intercept` answers its tool calls in a shadow.
"""
