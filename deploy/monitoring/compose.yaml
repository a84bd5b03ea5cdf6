# Rondo, Prometheus and Grafana, on the host's loopback alone. RONDO_IMAGE names the image, and
# RONDO_MODELS a folder to serve in place of the demo's.
name: rondo
services:
  rondo:
    image: ${RONDO_IMAGE:?name an image that ./dev image built}
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 30s
    command: [--http-listen=0.0.0.0:8000]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000"]
    volumes: ["${RONDO_MODELS:-../../examples/gestures/models}:/models:ro"]
  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus-compose.yaml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/rondo.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/rondo.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/rondo.yaml:ro
      - ./dashboard.json:/etc/grafana/dashboards/rondo.json:ro
