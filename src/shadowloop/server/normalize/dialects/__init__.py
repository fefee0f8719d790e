"""One adapter for each convention of span attributes. Each translates to the GenAI conventions.

`base` shows how to add one. `foreign` makes the corrections that all of them need, and then `genai`
and `genai_content` read the result.
"""
