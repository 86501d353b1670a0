-- A history as format 3 stored it. Every later version must open it.
PRAGMA application_id = 1414221128;
PRAGMA user_version = 3;
BEGIN TRANSACTION;
CREATE TABLE loads (
    model_name TEXT, start_unix REAL, end_unix REAL, info TEXT, replica TEXT, PRIMARY KEY (model_name, start_unix)
);
INSERT INTO "loads" VALUES('mill',1.79837719484751272199e+09,1.79837719485238885881e+09,'{"name": "mill", "family": "llama", "task": "generate", "is_encoder_decoder": false, "parameters": 1000000, "weights": "Q8", "kv_cache": "F16", "device": "cpu", "hardware": "Some processor", "instruction_set": "avx2", "threads": 2, "vocab_size": 1000, "max_context": 2048, "max_concurrent": 4, "max_queue": 8, "block_tokens": 16, "kv_cache_tokens": 4096, "swap_tokens": 0, "weight_bytes": 1000000, "kv_bytes_per_token": 100, "read_bytes_per_s": 10000000000.0, "load_s": 0.5, "warm_up_s": 0.25, "gpu_uuids": [], "host_kv_bytes_per_token": 0, "replica": null}',NULL);
CREATE TABLE requests (
    id TEXT, model_name TEXT, route TEXT, stream INTEGER, status INTEGER, outcome TEXT, finish_reason TEXT,
    error_code TEXT, started_unix REAL, ended_unix REAL, end_to_end_ms REAL, ttft_ms REAL,
    receive_ms REAL, validation_ms REAL, queue_ms REAL, prefill_ms REAL, decode_ms REAL, post_processing_ms REAL,
    transmit_ms REAL, mean_gap_ms REAL, max_gap_ms REAL, prompt_tokens INTEGER, cached_tokens INTEGER,
    output_tokens INTEGER, max_tokens INTEGER, sampler TEXT, concurrency INTEGER, preemptions INTEGER,
    replica TEXT, choices INTEGER DEFAULT 1, drafted_tokens INTEGER DEFAULT 0, accepted_tokens INTEGER DEFAULT 0, num_hits INTEGER, chunk_size INTEGER, chunks_used INTEGER, raw_text_tokens INTEGER, timings TEXT, gaps_ms BLOB
, error_param TEXT, parted_at_token INTEGER, parted_at_message INTEGER, parted_within TEXT, repeated_tokens INTEGER);
INSERT INTO "requests" VALUES('old','mill','/v1/completions',0,200,'ok','stop',NULL,1.79837719273870635027e+09,1.79837719484870624548e+09,2110.0,2100.0,0.0,0.0,2000.0,100.0,10.0,0.0,0.0,10.0,10.0,10,0,2,NULL,'greedy',1,0,NULL,1,0,0,NULL,NULL,NULL,NULL,NULL,X'00002041',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "requests" VALUES('old-refused','mill','/v1/completions',0,400,'validation','stop','invalid_request',1.79837719464989805222e+09,1.79837719475989794726e+09,110.0,100.0,0.0,0.0,0.0,100.0,10.0,0.0,0.0,10.0,10.0,10,0,2,NULL,'greedy',1,0,NULL,1,0,0,NULL,NULL,NULL,NULL,NULL,X'00002041',NULL,NULL,NULL,NULL,NULL);
CREATE TABLE samples (
    model_name TEXT, start_unix REAL, end_unix REAL, running INTEGER, pending INTEGER, swapped INTEGER,
    gpu_kv_cache_percent REAL, cpu_kv_cache_percent REAL, prompt_tokens_per_s REAL, generation_tokens_per_s REAL,
    memory_weights_bytes INTEGER, memory_kv_live_bytes INTEGER, memory_kv_cached_bytes INTEGER,
    memory_swap_bytes INTEGER, memory_scratch_bytes INTEGER,
    preemptions INTEGER, swap_outs INTEGER, prefill_seconds REAL, decode_seconds REAL, decode_bytes INTEGER,
    replica TEXT, gpu_utilization_percent REAL, gpu_memory_used_bytes INTEGER, gpu_memory_total_bytes INTEGER, prefill_steps INTEGER, decode_steps INTEGER, op_seconds TEXT
);
INSERT INTO "samples" VALUES('mill',1.79837719484795093534e+09,1.79837719485240888597e+09,3,0,0,0.0,0.0,0.0,0.0,0,0,0,0,0,0,0,0.0,0.0,0,NULL,NULL,NULL,NULL,0,0,NULL);
CREATE INDEX requests_by_end ON requests (ended_unix);
CREATE INDEX requests_by_id ON requests (id);
CREATE INDEX samples_by_end ON samples (end_unix);
COMMIT;
