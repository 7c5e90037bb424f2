// The plain requests of peers.py, for k6.
import http from "k6/http";

const rate = Number(__ENV.RATE);
const body = JSON.stringify({ model: "truth", prompt: "the ".repeat(32), max_tokens: 1 });

export const options = {
  discardResponseBodies: true,
  scenarios: {
    load: { executor: "constant-arrival-rate", rate, duration: `${__ENV.SECONDS}s`, preAllocatedVUs: 20 + rate / 20 },
  },
};

export default function () {
  http.post(`${__ENV.URL}/v1/completions`, body, { headers: { "content-type": "application/json" } });
}

export function handleSummary(data) {
  return { "k6.json": JSON.stringify(data.metrics) };
}
