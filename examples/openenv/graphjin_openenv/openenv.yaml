spec_version: 1
name: graphjin_openenv
version: 0.1.0
type: space
runtime: fastapi
app: graphjin_openenv.server.app:app
port: 8000
