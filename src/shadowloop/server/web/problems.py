"""An error as a page, or under /api as JSON."""

from http import HTTPStatus

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from shadowloop.records.errors import InputError
from shadowloop.server.web.pages import render


class NotFound(InputError):
    """The request names something that the store does not hold."""


class Problem(BaseModel):
    error: str


def is_api(request: Request) -> bool:
    return request.url.path.startswith("/api/")


async def explain(request: Request, error: Exception) -> Response:
    status, message = _status_and_message(request, error)
    if is_api(request):
        return JSONResponse(Problem(error=message).model_dump(), status)
    title = HTTPStatus(status).phrase.capitalize()
    return render("problem.html", status_code=status, title=title, message=message)


def _status_and_message(request: Request, error: Exception) -> tuple[int, str]:
    match error:
        case RequestValidationError():
            return 400, "; ".join(
                f'"{".".join(map(str, each["loc"][1:] or each["loc"]))}": {each["msg"]}'
                for each in error.errors()
            )
        case HTTPException(status_code=404, detail="Not Found"):
            return 404, f"there is nothing at {request.url.path}"
        case HTTPException():
            return error.status_code, error.detail
        case NotFound():
            return 404, str(error)
        case InputError():
            return 400, str(error)
        case OSError():
            return 503, f"the store cannot be read: {error.strerror or error}"
    return 500, str(error)
