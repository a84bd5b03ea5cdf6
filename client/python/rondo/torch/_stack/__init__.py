"""From captured graphs to a safetensors file, where they are a bare stack by their structure."""
