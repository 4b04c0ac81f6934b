package report

import "testing"

func TestWording(t *testing.T) {
	requests := Requests{Total: 110, Keyless: 10, Outcomes: map[string]uint64{"owner": 50, "pinned": 45, "keyless": 10, "retry": 1, "backup": 4}}
	requests.Moved = map[string]uint64{"retry": 1, "backup": 3}
	for _, c := range [][2]string{
		{Percent(0), "0.00%"}, {Percent(1e-9), "<0.01%"}, {Percent(1 - 1e-9), ">99.99%"}, {Percent(1), "100.00%"},
		{Printable("zoë \x1b[2J\xff\u202e"), `zoë \x1b[2J\xff\u202e`},
		{MoveReasons(requests), "backup 3 (3.00%), retry 1 (1.00%)"}, {OtherReasons(requests), "backup 1 (1.00%)"},
		{Seconds(0.0123456), "12.3ms"}, {Seconds(1799.6), "30m0s"},
		{Remaining(Drain{InFlight: 1, Pins: 2, Unconfirmed: "why"}), "1 in flight and 2 pinned (why)"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %q, want %q", c[0], c[1])
		}
	}
}
