FROM listed WHERE run_id = $run_id
