"""Support for agent frameworks, with one folder for each.

A folder has two independent parts:

- `attach.py` records the framework's runs and applies breakers to them, for `sl.attach`.
- `intercept.py` answers its tool calls in a run-mode candidate. A worker applies it as soon as
  the framework is imported, whether or not the agent is attached.

To add a framework, here `acme`, first write `acme/attach.py`, and list the package in
`attach.FRAMEWORKS`. `wrap` calls a `begin` function before each call, and ends the operation that
it returns when the call or its stream is finished:

    def attach(agent, options):
        attachment = Attachment(options, agent.name)

        def begin_model_call(args, kwargs):
            return begin_client_call(attachment, lambda: kwargs, lambda reply: reply.to_dict())

        def begin_tool_call(args, kwargs):
            return attachment.begin_tool_call(kwargs["name"], kwargs["arguments"])

        attached = copy.copy(agent)
        attached.run = wrap(attached.run, lambda args, kwargs: AttachedRun(attachment, None))
        attached.call_model = wrap(attached.call_model, begin_model_call)
        attached.call_tool = wrap(attached.call_tool, begin_tool_call)
        return attached

Where a hook is not a function that can be wrapped, use `try_begin` and `activate`, and end the
operation yourself. Where the framework has no hook at all, use `sdk.patching.apply_once`.

Then write `acme/intercept.py`, and list it in `sdk.candidate.libraries._FRAMEWORKS`:

    def intercept():
        patch(acme.Agent, "call_tool", intercepting(_describe))

    def _describe(args, kwargs):
        return ToolInvocation(kwargs["name"], kwargs["arguments"])

Last, add a driver to `tests/integration/integrations/drivers.py`, to run the shared tests on it.
"""
