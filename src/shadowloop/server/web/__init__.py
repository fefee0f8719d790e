"""The pages and their JSON API."""
