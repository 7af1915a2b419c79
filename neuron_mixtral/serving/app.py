"""The routes: SageMaker's container contract, and those that TGI and OpenAI clients expect."""

import time
from dataclasses import dataclass
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import Receive, Scope, Send

from neuron_mixtral.serving.call import Call, encode_json
from neuron_mixtral.serving.exchange import Exchange, require_key
from neuron_mixtral.serving.openai import ChatCall, CompletionCall
from neuron_mixtral.serving.service import Refusal, Service
from neuron_mixtral.serving.tgi import TgiGenerateCall, TgiStreamCall

_ROUTES: dict[str, type[Call] | None] = {
    "/invocations": None,
    "/": None,
    "/generate": TgiGenerateCall,
    "/generate_stream": TgiStreamCall,
    "/v1/completions": CompletionCall,
    "/v1/chat/completions": ChatCall,
}
# SageMaker allows 100 MB in flight, so payloads of 1 MB allow this many.
_MAX_CONCURRENT_TRANSFORMS = 100


@dataclass
class _Generation:
    """Plain ASGI, since it must watch for a disconnect while it waits."""

    service: Service
    route: type[Call] | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(self.service, self.route, scope, receive, send).run()


def create_app(service: Service) -> FastAPI:
    app, started = FastAPI(openapi_url=None), int(time.time())
    for path, route in _ROUTES.items():
        generation: Any = _Generation(service, route)
        app.add_route(path, generation, methods=["POST"])

    async def authorised(request: Request) -> None:
        require_key(service.settings.api_key, request)

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        body = encode_json(ChatCall.error(refusal.status, str(refusal)))
        return Response(body, refusal.status, media_type="application/json")

    @app.api_route("/ping", methods=["GET", "POST"])
    async def ping() -> Response:
        try:
            service.available()
        except Refusal:
            return Response(status_code=503)
        return Response()

    @app.get("/execution-parameters", dependencies=[Depends(authorised)])
    async def execution_parameters() -> dict[str, Any]:
        # A record a request, since a megabyte of prompts would outlast a transform's timeout.
        slots = service.available().slots
        concurrency = min(2 * slots, slots + service.settings.max_queue, _MAX_CONCURRENT_TRANSFORMS)
        return {
            "MaxConcurrentTransforms": concurrency,
            "BatchStrategy": "SINGLE_RECORD",
            "MaxPayloadInMB": 1,
        }

    @app.get("/v1/models", dependencies=[Depends(authorised)])
    async def models() -> dict[str, Any]:
        served = service.available().served
        model = {"id": served.name, "object": "model", "created": started}
        model |= {"owned_by": "neuron-mixtral", "max_model_len": served.prompts.max_length}
        return {"object": "list", "data": [model]}

    @app.get("/metrics", dependencies=[Depends(authorised)])
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
