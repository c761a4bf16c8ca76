-- Two actions for a connection's first request, before HAProxy's HTTP parser is given it. That has
-- one fixed time-out however full HAProxy is, and ignores `http-error`, so its errors are HTML.
-- `ingress_limits.py` has the rules that call these, and passes the arguments.

local arguments = table.pack(...)
local max_header_bytes = tonumber(arguments[1])
local bodies = {}
for index = 2, arguments.n, 2 do
  bodies[arguments[index]] = arguments[index + 1]
end

local REASONS = {
  ["400"] = "Bad Request",
  ["408"] = "Request Timeout",
  ["414"] = "URI Too Long",
  ["431"] = "Request Header Fields Too Large",
}

local function refuse(txn, status)
  local head = "HTTP/1.1 %s %s\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
  local body = bodies[status]
  txn.res:send(head:format(status, REASONS[status], #body) .. "connection: close\r\n\r\n" .. body)
  txn:done()
end

-- Gives the headers only `txn.grace` milliseconds.
core.register_action("hurry", { "tcp-req" }, function(txn)
  if txn.f:req_proto_http() == 1 or not txn.req:may_recv() then
    return act.CONTINUE
  end
  local clock = core.now()
  local now = clock.sec * 1000 + clock.usec // 1000
  local deadline = txn:get_var("txn.deadline") or now + txn:get_var("txn.grace")
  if now < deadline then
    txn:set_var("txn.deadline", deadline)
    act.wake_time(deadline - now) -- or sooner, when data comes
    return act.YIELD
  end
  return txn.req:input() > 0 and refuse(txn, "408") or act.ABORT
end)

-- Refuses headers that are too long, late or malformed.
core.register_action("judge", { "tcp-req" }, function(txn)
  local data = txn.req:data()
  local first = data:find("[^\r\n]") or #data + 1
  local _, last = data:find("\n\r?\n", first)
  if (last or #data) > max_header_bytes then
    local line_end = data:find("\n", first, true) or #data
    refuse(txn, line_end > max_header_bytes and "414" or "431")
  elseif txn.f:req_proto_http() ~= 1 then
    refuse(txn, not last and txn:get_var("txn.waited") > 500 and "408" or "400")
  end
end)
