apiVersion: v2
name: shadowloop
description: Record LLM agents' loops, mirror live traffic to candidates, and gate their rollouts.
type: application
version: 0.1.0
appVersion: "0.1.0"
keywords: [agents, opentelemetry, shadow-testing]
