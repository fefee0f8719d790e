// A support agent that writes GenAI spans with the OpenTelemetry SDK for JavaScript.
// The standard variables say where the model and the collector are.
const { trace } = require("@opentelemetry/api");
const { OTLPTraceExporter } = require("@opentelemetry/exporter-trace-otlp-http");
const { resourceFromAttributes } = require("@opentelemetry/resources");
const { BatchSpanProcessor, NodeTracerProvider } = require("@opentelemetry/sdk-trace-node");

const MODEL = "gpt-4o";
const GET_ORDER = {
  name: "get_order",
  parameters: { type: "object", properties: { order_id: { type: "string" } } },
};

function inSpan(operation, subject, attributes, work) {
  const options = { attributes: { "gen_ai.operation.name": operation, ...attributes } };
  return trace.getTracer("shop").startActiveSpan(`${operation} ${subject}`, options, async (span) => {
    try {
      return await work(span);
    } finally {
      span.end();
    }
  });
}

function asParts({ role, content, tool_calls: calls, tool_call_id: id }) {
  if (role === "tool") {
    return { role, parts: [{ type: "tool_call_response", id, response: content }] };
  }
  const requests = calls?.map((call) => ({ type: "tool_call", id: call.id, ...call.function }));
  return { role, parts: requests ?? [{ type: "text", content }] };
}

function chat(messages) {
  const attributes = {
    "gen_ai.request.model": MODEL,
    "gen_ai.request.temperature": 0.5,
    "gen_ai.input.messages": JSON.stringify(messages.map(asParts)),
    "gen_ai.tool.definitions": JSON.stringify([{ type: "function", ...GET_ORDER }]),
  };
  return inSpan("chat", MODEL, attributes, async (span) => {
    const tools = [{ type: "function", function: GET_ORDER }];
    const response = await fetch(`${process.env.OPENAI_BASE_URL}/chat/completions`, {
      method: "POST",
      body: JSON.stringify({ model: MODEL, temperature: 0.5, messages, tools }),
    });
    const { choices, usage } = await response.json();
    span.setAttributes({
      "gen_ai.output.messages": JSON.stringify([asParts(choices[0].message)]),
      "gen_ai.usage.input_tokens": usage.prompt_tokens,
      "gen_ai.usage.output_tokens": usage.completion_tokens,
    });
    return choices[0].message;
  });
}

function getOrder({ id, function: { name, arguments: given } }) {
  const attributes = { "gen_ai.tool.call.id": id, "gen_ai.tool.call.arguments": given };
  return inSpan("execute_tool", name, attributes, (span) => {
    const content = `${JSON.parse(given).order_id} has shipped`;
    span.setAttribute("gen_ai.tool.call.result", content);
    return { role: "tool", tool_call_id: id, content };
  });
}

async function answer(question) {
  const messages = [{ role: "user", content: question }];
  for (let reply = await chat(messages); reply.tool_calls; reply = await chat(messages)) {
    messages.push(reply, ...(await Promise.all(reply.tool_calls.map(getOrder))));
  }
}

const provider = new NodeTracerProvider({
  resource: resourceFromAttributes({ "service.name": "shop", "service.version": "v1" }),
  spanProcessors: [new BatchSpanProcessor(new OTLPTraceExporter())],
});
provider.register();
inSpan("invoke_agent", "support", {}, () => answer("Where is A17?")).then(() => provider.shutdown());
