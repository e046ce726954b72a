# The operator. Every job's pods also run it once, as the init container that brings the runtime.
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim

FROM ${BASE_IMAGE} AS python
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates python3 \
 && rm -rf /var/lib/apt/lists/*

FROM python AS requirements
COPY pyproject.toml docker/requirements.py ./
RUN python3 requirements.py >/requirements.txt

FROM python AS dependencies
ARG PIP_CERT PIP_NO_CACHE_DIR=1
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv
COPY --from=requirements /requirements.txt ./
COPY constraints.txt ./
RUN python3 -m venv /opt/dsjob && /opt/dsjob/bin/pip install -c constraints.txt -r requirements.txt

FROM dependencies AS source
ARG PIP_CERT
COPY . /source
RUN /opt/dsjob/bin/pip install --no-deps --prefix /installed /source

FROM python
COPY --from=dependencies /opt/dsjob /opt/dsjob
COPY --from=source /installed /opt/dsjob
ENV PATH=/opt/dsjob/bin:/usr/local/bin:/usr/bin:/bin
USER 1000:1000
ENTRYPOINT ["dsjob"]
CMD ["operator"]
