"""The model that says whether two replies tell the user the same thing."""

from pydantic import Field

from shadowloop.records.config_table import OPENAI_URL, Address, Table


class Judge(Table):
    model: str = Field(min_length=1)
    base_url: Address = OPENAI_URL
    api_key_env: str | None = None
