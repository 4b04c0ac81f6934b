package consistentring_test

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

const simulatedSlots = 2

func TestSimulatedPrompts(t *testing.T) {
	policy := byPrompt + " {\nOPTIONS\n}"
	simulate(t, scenario{
		schedules: *schedules / 2,
		length:    2 * time.Minute,
		policies:  []string{policy, policy, policy + "\nlb_retries 2", policy + "\nlb_try_duration 5m"},
		extras:    []string{quickChecks, "fail_duration 5s"},
		play:      (*simulation).playPrompts,
		events: []string{
			"a prompt waits for a slot", "a client hangs up", "a version answers", "a drained app is passed over",
			"a request has to succeed",
		},
	})
}

func (s *simulation) playPrompts() {
	for _, a := range s.apps {
		s.serveChats(a)
	}
	// There are more clients than slots, and some share an API key.
	for i := range 10 {
		s.chat(withKey(fmt.Sprint("key", i%4)))
	}
	s.run()
	s.checkAllSlotsAreFree()
}

// serveChats makes an app an LLM server that works for the time in X-Work, and then gives the prompt back.
func (s *simulation) serveChats(a *app) {
	var running atomic.Int32
	a.handle(func(out http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/props":
			_, _ = fmt.Fprintf(out, `{"total_slots": %d}`, simulatedSlots)
		case "/v1/models":
			_, _ = io.WriteString(out, `{"object": "list", "data": [{"id": "m"}]}`)
		case chatPath:
			s.checkSlots(a, int(running.Add(1)))
			defer running.Add(-1)
			_, _ = io.Copy(out, r.Body)
			work, _ := time.ParseDuration(r.Header.Get("X-Work"))
			select {
			case <-time.After(work):
			case <-r.Context().Done():
			}
		}
	})
}

// checkSlots is called when a prompt arrives. After a fault or a return, the ring may have yet to learn the slots.
func (s *simulation) checkSlots(a *app, running int) {
	from := time.Now().Add(-30 * time.Second)
	if running > simulatedSlots && a.isWell(from) && s.stayed(a, from, isListed) {
		s.errorf("%s has %d prompts for %d slots", a.address, running, simulatedSlots)
	}
}

// chat has a client hold conversations of a few turns, and hang up on some prompts.
func (s *simulation) chat(u *user) {
	var turns []string
	s.repeat(2*time.Second, func(random *rand.Rand) {
		if random.IntN(3) == 0 {
			turns = nil
		}
		turns = append(turns, fmt.Sprint("Say ", random.Uint64()))
		work := between(random, step, 5*time.Second)
		u.header.Set("X-Work", work.String())
		u.patience = 10 * time.Minute
		if random.IntN(4) == 0 {
			u.patience = between(random, time.Millisecond, 4*time.Second)
		}
		began, prompt := time.Now(), chat("m", "Be brief.", turns...)
		got := s.askAs(u, prompt)
		took := time.Since(began)
		switch {
		case took >= 10*time.Minute:
			s.errorf("a prompt from %s has never been answered", clock(began))
		case took > u.patience+noticeTime && s.ready(time.Now().Add(-noticeTime)) > 0:
			// While no app is ready, Caddy itself goes on trying for lb_try_duration.
			s.errorf("a prompt whose client left at %s has ended only now", clock(began.Add(u.patience)))
		case took >= u.patience:
			s.events.count("a client hangs up")
			return
		case got.status == http.StatusOK && got.body != prompt:
			s.errorf("the prompt %s got the answer %s", prompt, got.body)
		case got.status == http.StatusOK && took > work+time.Second:
			s.events.count("a prompt waits for a slot")
		}
		s.checkFreeChoice(got, began)
	})
}

// checkAllSlotsAreFree lets all faults end, and then sends as many prompts as there are slots. None may wait.
func (s *simulation) checkAllSlotsAreFree() {
	for len(s.troubled(time.Now())) > 0 {
		time.Sleep(time.Second)
	}
	// An app that has erred gets its full share again only once it has answered some prompts.
	for range 60 {
		s.askMany(1)
		time.Sleep(time.Second)
	}
	var burst sync.WaitGroup
	for i := range simulatedSlots * len(s.apps) {
		burst.Go(func() {
			u := withKey("burst")
			u.header.Set("X-Work", "10s")
			began := time.Now()
			got := s.askAs(u, chat("m", "", strings.Repeat("More. ", i+1)))
			if got.status != http.StatusOK {
				s.errorf("a prompt got %d after all faults", got.status)
			}
			if took := time.Since(began); took > 11*time.Second {
				s.errorf("a prompt of 10s took %v, though every one had a slot", took)
			}
		})
	}
	burst.Wait()
}
