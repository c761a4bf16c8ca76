-- Waits for a connection's first headers, before HAProxy's own parser is given them. That parser has
-- one fixed time-out however full HAProxy is, and ignores `http-error`, so its errors are HTML.
-- `ingress_limits.py` has the rules that call this, and passes the arguments.

local arguments = table.pack(...)
local header_ms, crowded, pressed = tonumber(arguments[1]), tonumber(arguments[2]), tonumber(arguments[3])
local bodies = {}
for index = 4, arguments.n, 2 do
  bodies[arguments[index]] = arguments[index + 1]
end

local MAX_HEADER_BYTES = 15200 -- about what HAProxy's buffer takes
local CROWDED_MS, PRESSED_MS = 1000, 250
local REASONS = {
  ["400"] = "Bad Request",
  ["408"] = "Request Timeout",
  ["414"] = "URI Too Long",
  ["431"] = "Request Header Fields Too Large",
}

local function descriptors(txn)
  local held = txn.f:fe_conn()
  for name in pairs(core.backends) do
    held = held + txn.f:be_conn(name)
  end
  return held
end

local function age_ms(txn)
  local clock = core.now()
  local now = clock.sec * 1000 + clock.usec // 1000
  local began = txn:get_var("txn.began") or now
  txn:set_var("txn.began", began)
  return now - began
end

local function is_late(txn, age)
  local held = age >= PRESSED_MS and descriptors(txn) or 0
  return held > pressed or (held > crowded and age >= CROWDED_MS) or age >= header_ms
end

-- Returns "whole", "http2", "close" or a status, or nil while the headers may still come.
local function judge(txn, age)
  local data = txn.req:input() > 0 and txn.req:data() or ""
  local first = data:find("[^\r\n]") or #data + 1
  local _, last = data:find("\n\r?\n", first)
  if (last or #data) > MAX_HEADER_BYTES then
    return (data:find("\n", first, true) or math.huge) > MAX_HEADER_BYTES and "414" or "431"
  elseif last and data:sub(1, 14) == "PRI * HTTP/2.0" then
    return descriptors(txn) > crowded and "close" or "http2" -- it could not be closed after a reply
  elseif last then
    return "whole"
  elseif data:find("^[^%g]", first) then -- such as TLS
    return "400"
  elseif not txn.req:may_recv() then
    return "close"
  elseif is_late(txn, age) then
    -- A client's pool would take a 408 on an unused connection for the reply to its next request.
    return #data > 0 and "408" or "close"
  end
end

core.register_action("await_headers", { "tcp-req" }, function(txn)
  local age = age_ms(txn)
  local verdict = judge(txn, age)
  if verdict then
    txn:set_var("sess.verdict", verdict)
    return act.CONTINUE
  end
  local next_check = age < PRESSED_MS and PRESSED_MS or age < CROWDED_MS and CROWDED_MS or 4 * age
  act.wake_time(math.min(next_check, header_ms) - age) -- or sooner, when data comes
  return act.YIELD
end)

core.register_action("refuse", { "tcp-req" }, function(txn)
  local verdict = txn:get_var("sess.verdict")
  local status = bodies[verdict] and verdict or "400"
  local head = "HTTP/1.1 %s %s\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
  local body = bodies[status]
  txn.res:send(head:format(status, REASONS[status], #body) .. "connection: close\r\n\r\n" .. body)
  txn:done()
end)
