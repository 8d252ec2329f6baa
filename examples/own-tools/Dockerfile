# docker build -t localhost/own-tools:1 examples/own-tools
FROM python:3.14-slim
WORKDIR /app
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt
CMD ["python", "-m", "mcp_server_time"]
