SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.backlogs (
    account text NOT NULL,
    model text NOT NULL,
    tasks bigint NOT NULL,
    size bigint NOT NULL
);
CREATE TABLE public.batches (
    first bigint NOT NULL,
    id text NOT NULL,
    account text NOT NULL,
    model text NOT NULL,
    key text NOT NULL,
    api text NOT NULL,
    status text NOT NULL,
    total bigint NOT NULL,
    succeeded bigint NOT NULL,
    failed bigint NOT NULL,
    input_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    reasoning_tokens bigint NOT NULL,
    created double precision NOT NULL,
    ended double precision,
    idempotency bytea,
    contents bytea
);
CREATE TABLE public.baton_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.buckets (
    name text NOT NULL,
    requests double precision NOT NULL,
    tokens double precision NOT NULL
);
CREATE TABLE public.daily_usage (
    account text NOT NULL,
    day text NOT NULL,
    model text NOT NULL,
    input_price text NOT NULL,
    cached_input_price text NOT NULL,
    output_price text NOT NULL,
    requests bigint NOT NULL,
    input_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL
);
CREATE TABLE public.items (
    number bigint NOT NULL,
    error_code integer,
    reference bytea,
    body bytea,
    result bytea
);
CREATE TABLE public.keys (
    id text NOT NULL,
    digest bytea NOT NULL,
    account text NOT NULL,
    name text NOT NULL,
    is_admin boolean NOT NULL,
    created double precision NOT NULL,
    revoked double precision
);
CREATE TABLE public.keys_revision (
    number bigint NOT NULL
);
CREATE TABLE public.outbox (
    id text NOT NULL,
    webhook text NOT NULL,
    batch text NOT NULL,
    body text NOT NULL,
    created double precision NOT NULL,
    due double precision NOT NULL,
    attempts integer NOT NULL
);
CREATE TABLE public.queue (
    id integer NOT NULL,
    next_item bigint NOT NULL,
    claims_full_at double precision NOT NULL,
    paused boolean NOT NULL,
    busy_threshold double precision,
    items_per_second double precision
);
CREATE TABLE public.tasks (
    turn bigint NOT NULL,
    item bigint NOT NULL,
    batch bigint NOT NULL,
    prefix bigint NOT NULL,
    model text NOT NULL,
    account text NOT NULL,
    size integer NOT NULL,
    strikes integer NOT NULL,
    holder text,
    expires double precision
);
CREATE TABLE public.usage (
    id text NOT NULL,
    "time" double precision NOT NULL,
    account text NOT NULL,
    model text NOT NULL,
    key text NOT NULL,
    kind text NOT NULL,
    outcome text NOT NULL,
    input_price text NOT NULL,
    cached_input_price text NOT NULL,
    output_price text NOT NULL,
    requests bigint NOT NULL,
    input_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL
);
INSERT INTO public.backlogs VALUES ('acme', 'tiny', 2, 208);
INSERT INTO public.batches VALUES (1, '3a130565-1583-4829-93ce-9d5d35ab8fca', 'acme', 'tiny', '8efe81c73bf4', 'http', 'succeeded', 2, 2, 0, 7, 0, 8, 0, 1798611065.2986143, 1798611065.4452152, NULL, '\x5fd214233abce22b57e19bb65879947a876a49b8768bd5cab0b5e357b5f7260d');
INSERT INTO public.batches VALUES (3, 'eadd0549-b169-4b14-93c3-d7f7cd6dec15', 'acme', 'tiny', '8efe81c73bf4', 'http', 'queued', 2, 0, 0, 0, 0, 0, 0, 1798611072.3610537, NULL, NULL, '\x5fd214233abce22b57e19bb65879947a876a49b8768bd5cab0b5e357b5f7260d');
INSERT INTO public.baton_version VALUES ('0001');
INSERT INTO public.buckets VALUES ('acme (600, 0)', 1798611065.3653102, 1798611065.2611625);
INSERT INTO public.daily_usage VALUES ('acme', '2026-12-30', 'tiny', '0.6', '0.1', '3.0', 4, 319, 144, 16);
INSERT INTO public.items VALUES (1, NULL, '\x226f6e6522', NULL, '\x7b226964223a2263686174636d706c2d3364363063353164363535343430303638303935326337336637656366643563222c2263726561746564223a313739383631313036352c226d6f64656c223a2274696e79222c226f626a656374223a22636861742e636f6d706c6574696f6e222c2263686f69636573223a5b7b22696e646578223a302c226c6f6770726f6273223a6e756c6c2c2266696e6973685f726561736f6e223a226c656e677468222c226d657373616765223a7b22726f6c65223a22617373697374616e74222c22636f6e74656e74223a22efbfbdefbfbd5c725c62222c227265667573616c223a6e756c6c7d7d5d2c227573616765223a7b2270726f6d70745f746f6b656e73223a332c22636f6d706c6574696f6e5f746f6b656e73223a342c22746f74616c5f746f6b656e73223a372c2270726f6d70745f746f6b656e735f64657461696c73223a7b226361636865645f746f6b656e73223a307d2c22636f6d706c6574696f6e5f746f6b656e735f64657461696c73223a7b22726561736f6e696e675f746f6b656e73223a307d7d7d');
INSERT INTO public.items VALUES (2, NULL, '\x227477c3b622', NULL, '\x7b226964223a2263686174636d706c2d3664313562653833386133633466396139323331623065303333643963353438222c2263726561746564223a313739383631313036352c226d6f64656c223a2274696e79222c226f626a656374223a22636861742e636f6d706c6574696f6e222c2263686f69636573223a5b7b22696e646578223a302c226c6f6770726f6273223a6e756c6c2c2266696e6973685f726561736f6e223a226c656e677468222c226d657373616765223a7b22726f6c65223a22617373697374616e74222c22636f6e74656e74223a22efbfbdefbfbd3cefbfbd222c227265667573616c223a6e756c6c7d7d5d2c227573616765223a7b2270726f6d70745f746f6b656e73223a342c22636f6d706c6574696f6e5f746f6b656e73223a342c22746f74616c5f746f6b656e73223a382c2270726f6d70745f746f6b656e735f64657461696c73223a7b226361636865645f746f6b656e73223a307d2c22636f6d706c6574696f6e5f746f6b656e735f64657461696c73223a7b22726561736f6e696e675f746f6b656e73223a307d7d7d');
INSERT INTO public.items VALUES (3, NULL, '\x226f6e6522', '\x7b2270726f6d7074223a226f6e65222c22726177223a747275652c226d61785f746f6b656e73223a342c2274656d7065726174757265223a302c2269676e6f72655f656f73223a747275652c2265787465726e616c5f7265666572656e6365223a226f6e65227d', NULL);
INSERT INTO public.items VALUES (4, NULL, '\x227477c3b622', '\x7b2270726f6d7074223a227477c3b6222c22726177223a747275652c226d61785f746f6b656e73223a342c2274656d7065726174757265223a302c2269676e6f72655f656f73223a747275652c2265787465726e616c5f7265666572656e6365223a227477c3b6227d', NULL);
INSERT INTO public.keys VALUES ('8efe81c73bf4', '\x8ca8af91331b426954f2e81b309516d56d4ceed95db8629a76f5dacc5033529b', 'acme', 'live', false, 1798611019.1851811, NULL);
INSERT INTO public.keys VALUES ('6cdd91b0c4ed', '\xc666f8aba68cbcc170d95559bb6230cbf55c0fd15a99468d77b98493edac91e5', 'default', '', true, 1798611027.103547, NULL);
INSERT INTO public.keys VALUES ('6b5d0178427b', '\x3352ca1ccd067f166b15b498b5c16892f6868cc251f63ccc1e71644dbed77595', 'acme', 'revoked', false, 1798611023.6032028, 1798611031.0147185);
INSERT INTO public.keys_revision VALUES (4);
INSERT INTO public.outbox VALUES ('msg_8ad926a2fdb543d68798662a01977e1a', 'de0a9c91017aebcbef7f35b9d1cfbd2d', '3a130565-1583-4829-93ce-9d5d35ab8fca', '{"type": "cf.workersAi.model.batch.queued", "source": {"type": "workersAi.model", "modelName": "tiny"}, "payload": {"requestId": "3a130565-1583-4829-93ce-9d5d35ab8fca"}, "metadata": {"accountId": "acme", "eventSubscriptionId": "de0a9c91017aebcbef7f35b9d1cfbd2d", "eventSchemaVersion": 1, "eventTimestamp": "2026-12-30T06:11:05.298Z"}}', 1798611065.2986143, 1798611072.9681816, 3);
INSERT INTO public.outbox VALUES ('msg_9a7f59130ca644b38394acd85a24724f', 'de0a9c91017aebcbef7f35b9d1cfbd2d', '3a130565-1583-4829-93ce-9d5d35ab8fca', '{"type": "cf.workersAi.model.batch.succeeded", "source": {"type": "workersAi.model", "modelName": "tiny"}, "payload": {"requestId": "3a130565-1583-4829-93ce-9d5d35ab8fca"}, "metadata": {"accountId": "acme", "eventSubscriptionId": "de0a9c91017aebcbef7f35b9d1cfbd2d", "eventSchemaVersion": 1, "eventTimestamp": "2026-12-30T06:11:05.445Z"}}', 1798611065.4452152, 1798611072.9712083, 3);
INSERT INTO public.outbox VALUES ('msg_f995fb674d654b65af2be9f62f1f1b71', 'de0a9c91017aebcbef7f35b9d1cfbd2d', 'eadd0549-b169-4b14-93c3-d7f7cd6dec15', '{"type": "cf.workersAi.model.batch.queued", "source": {"type": "workersAi.model", "modelName": "tiny"}, "payload": {"requestId": "eadd0549-b169-4b14-93c3-d7f7cd6dec15"}, "metadata": {"accountId": "acme", "eventSubscriptionId": "de0a9c91017aebcbef7f35b9d1cfbd2d", "eventSchemaVersion": 1, "eventTimestamp": "2026-12-30T06:11:12.361Z"}}', 1798611072.3610537, 1798611072.3610537, 0);
INSERT INTO public.queue VALUES (1, 5, 0, true, NULL, NULL);
INSERT INTO public.tasks VALUES (3, 3, 3, 31154033630790060, 'tiny', 'acme', 103, 0, NULL, NULL);
INSERT INTO public.tasks VALUES (4, 4, 3, 3175105221742707, 'tiny', 'acme', 105, 0, NULL, NULL);
INSERT INTO public.usage VALUES ('1496da36694e4a9687d6dbc74afb1ba8', 1798611065.2088032, 'acme', 'tiny', '8efe81c73bf4', 'sync', 'completed', '0.6', '0.1', '3.0', 1, 156, 0, 4);
INSERT INTO public.usage VALUES ('45afc73cde2e45d4942048ada20e5e4c', 1798611065.2914498, 'acme', 'tiny', '8efe81c73bf4', 'sync', 'completed', '0.6', '0.1', '3.0', 1, 156, 144, 4);
INSERT INTO public.usage VALUES ('3d60c51d6554400680952c73f7ecfd5c', 1798611065.4405499, 'acme', 'tiny', '8efe81c73bf4', 'batch', 'completed', '0.6', '0.1', '3.0', 1, 3, 0, 4);
INSERT INTO public.usage VALUES ('6d15be838a3c4f9a9231b0e033d9c548', 1798611065.4412336, 'acme', 'tiny', '8efe81c73bf4', 'batch', 'completed', '0.6', '0.1', '3.0', 1, 4, 0, 4);
ALTER TABLE ONLY public.backlogs
    ADD CONSTRAINT backlogs_pkey PRIMARY KEY (account, model);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT batches_pkey PRIMARY KEY (first);
ALTER TABLE ONLY public.baton_version
    ADD CONSTRAINT baton_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.buckets
    ADD CONSTRAINT buckets_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.daily_usage
    ADD CONSTRAINT daily_usage_pkey PRIMARY KEY (account, day, model, input_price, cached_input_price, output_price);
ALTER TABLE ONLY public.items
    ADD CONSTRAINT items_pkey PRIMARY KEY (number);
ALTER TABLE ONLY public.keys
    ADD CONSTRAINT keys_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.keys_revision
    ADD CONSTRAINT keys_revision_pkey PRIMARY KEY (number);
ALTER TABLE ONLY public.outbox
    ADD CONSTRAINT outbox_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.queue
    ADD CONSTRAINT queue_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.tasks
    ADD CONSTRAINT tasks_pkey PRIMARY KEY (turn);
ALTER TABLE ONLY public.usage
    ADD CONSTRAINT usage_pkey PRIMARY KEY (id);
CREATE INDEX batches_by_account ON public.batches USING btree (account, first);
CREATE INDEX batches_by_end ON public.batches USING btree (ended);
CREATE UNIQUE INDEX batches_by_id ON public.batches USING btree (id);
CREATE UNIQUE INDEX batches_by_idempotency ON public.batches USING btree (account, idempotency);
CREATE INDEX outbox_by_due ON public.outbox USING btree (webhook, due);
CREATE INDEX tasks_by_prefix ON public.tasks USING btree (prefix, turn) WHERE (holder IS NULL);
CREATE INDEX tasks_leased ON public.tasks USING btree (holder) WHERE (holder IS NOT NULL);
CREATE INDEX tasks_struck ON public.tasks USING btree (model, strikes) WHERE (strikes > 0);
CREATE INDEX tasks_waiting ON public.tasks USING btree (model, account, turn) WHERE (holder IS NULL);
CREATE INDEX usage_by_time ON public.usage USING btree ("time");
