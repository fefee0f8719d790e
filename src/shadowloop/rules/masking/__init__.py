"""Detection of secrets and personal data, and masking of what is found.

The modules here are the one home of what such data looks like. `patterns` knows values by their
form, `names` by the field that holds them, `structures`, `assignments` and `commands` by the syntax
around them, and `people` knows names, addresses and birth dates. `discovery` collects those
from a whole conversation.

Three actions use them. `Masker` masks values before they are stored. The `personal_data` assertion
flags them, through `fully_masked`. A suite replaces them with stand-ins.
"""
