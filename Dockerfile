# docker build -t shadowloop:0.1.0 .
ARG PYTHON=3.13

FROM python:${PYTHON}-slim AS build
RUN pip install --no-cache-dir uv==0.13.15
ENV UV_PROJECT_ENVIRONMENT=/opt/shadowloop UV_PYTHON_DOWNLOADS=never UV_NO_CACHE=1
WORKDIR /source
# The dependencies are a step of their own, so that an edit to the code does not fetch them again.
COPY pyproject.toml uv.lock README.md LICENSE ./
RUN uv sync --locked --all-extras --no-install-project
COPY src src
RUN uv sync --locked --all-extras --no-editable

FROM python:${PYTHON}-slim
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp shadowloop \
    && install -d -o shadowloop -g shadowloop /data /cache
COPY --from=build /opt/shadowloop /opt/shadowloop
ENV PATH=/opt/shadowloop/bin:$PATH SHADOWLOOP_STORE=/data/store SHADOWLOOP_CACHE=/cache
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# DuckDB spills into the working folder.
WORKDIR /tmp
EXPOSE 4317 4318
HEALTHCHECK --interval=10s --timeout=10s --start-period=2m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 4318); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["shadowloop"]
CMD ["serve", "--host=0.0.0.0", "--grpc-port=4317"]
