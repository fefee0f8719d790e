"""The pages of `serve` and their JSON API.

`app.py` gathers the `*_routes.py` modules. Most pages call the API function beside them and pass
its result to a template, so that both show the same figures.
"""
