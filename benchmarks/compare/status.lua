-- Makes wrk count every answer that is not a 200, and end its output with a line of JSON.

local threads = {}
wrong = 0

function setup(thread)
  table.insert(threads, thread)
end

function response(status)
  if status ~= 200 then
    wrong = wrong + 1
  end
end

function done(summary)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.timeout
  for _, thread in ipairs(threads) do
    failed = failed + thread:get("wrong")
  end
  print(string.format('{"answered": %d, "failed": %d}', summary.requests, failed))
end
