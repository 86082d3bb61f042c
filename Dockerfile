# The default target holds the operator, the router and the sim engine. `--target torch` adds the torch engine.
FROM python:3.11-slim AS base
# LightGBM needs OpenMP.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 65532 --no-create-home --home-dir /tmp tailcut
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/constraints.txt PYTHONUNBUFFERED=1
WORKDIR /src
# Dependencies first, so that a change to the code rebuilds one small layer.
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    > requirements.txt && pip install -r requirements.txt
COPY . .
RUN pip install --no-deps .
WORKDIR /
ENTRYPOINT ["tailcut"]

FROM base AS torch
RUN pip install "/src[torch]"
USER 65532

FROM base AS tailcut
USER 65532
