# Add to .gitlab-ci.yml. The baseline and the candidate run in one job, so that they share a machine.
performance:
  image: python:3.11
  timeout: 30 minutes
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    - pip install -r requirements-bench.txt  # This file lists batchlens and your server.
    - bench gate --config bench.toml --out gate
  allow_failure:
    exit_codes: [3]  # An inconclusive result shows as a warning.
  artifacts:
    when: always
    paths: [gate]
    reports:
      junit: gate/junit.xml
