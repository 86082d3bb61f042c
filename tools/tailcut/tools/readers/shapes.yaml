# The formats that need more than the usual names of columns. `Shape` in shapes.py describes the fields.
# A record has the first shape whose marks it has.
- name: Tailcut's request log
  marks: [timings_ms]
  timeUnit: s
- name: a router's own log lines
  marks: [time, logger, level, message]
  leftOut: [{as: of the router's own log}]
- name: kv-cache-tester's sessions
  marks: [requests, block_size]
  isForTheSimulator: true
- name: AIBrix's workload
  marks: [requests, timestamp]
  timeUnit: ms
- name: AIPerf's sessions
  marks: [session_id, input_length]
  timeUnit: ms
  addsToHistory: true
- name: AIPerf's sessions
  marks: [session_id, text_input]
  timeUnit: ms
  addsToHistory: true
- name: AIPerf's sessions
  marks: [turns]
  timeUnit: ms
  addsToHistory: true
- name: AIPerf's export
  marks: [metadata, metrics]
  columns:
    time: metadata.request_start_ns
    prompt_tokens: metrics.input_sequence_length.value
    output_tokens: metrics.output_sequence_length.value
  timeUnit: ns
  leftOut:
    - {as: of a warm-up, column: metadata.benchmark_phase, values: [warmup]}
    - {as: that failed or have no output, column: metadata.was_cancelled, values: ["true"]}
- name: vllm bench serve
  marks: [input_lens, output_lens]
  columns: {time: start_times, prompt_tokens: input_lens, output_tokens: output_lens, error: errors}
  timeUnit: s
- name: LiteLLM's log
  marks: [call_type, startTime]
  leftOut:
    - {as: that failed or have no output, column: metadata.status, values: [failure]}
    - as: that generate no text
      column: call_type
      values: [embedding, aembedding, rerank, arerank, moderation, amoderation, image_generation, aimage_generation, speech, aspeech]
- name: Helicone's export
  marks: [cache_reference_id]
  leftOut:
    - {as: that a gateway's cache answered, column: cache_reference_id, unless: [00000000-0000-0000-0000-000000000000]}
- name: Bailian's trace
  marks: [chat_id, hash_ids]
  timeUnit: s
  usualBlockTokens: 16
- name: BurstGPT's trace
  marks: [log_type]
  timeUnit: s
- name: Langfuse's export
  marks: [type]
  leftOut: [{as: spans that are no request, column: type, values: [SPAN, EVENT, TOOL, AGENT, CHAIN, RETRIEVER, EVALUATOR, GUARDRAIL, EMBEDDING]}]
