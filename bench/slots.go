package main

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// fewSlots has four mock servers of two slots each, at 60% load.
func fewSlots(s settings) error {
	rows := [][]string{{"", "turns that waited for a slot"}}
	for _, c := range [][2]string{
		{"least_conn", "least_conn"}, {"conversation, headroom 2", conversationPolicy}, {"prompt", promptPolicy},
		{"prompt, with the slots told", promptPolicy + "\nunhealthy_request_count 2\nlb_try_duration 5m\nlb_try_interval 50ms"},
	} {
		progress.Printf("slots: %s", c[0])
		waited, err := shareThatWaits(s, c[1])
		if err != nil {
			return fmt.Errorf("%s: %w", c[0], err)
		}
		rows = append(rows, []string{c[0], percent(waited)})
	}
	printTable("Servers with two slots", rows)
	return nil
}

func shareThatWaits(s settings, policy string) (float64, error) {
	const servers, slots, work, load, patience = 4, 2, 100 * time.Millisecond, 0.6, 10 * time.Millisecond
	var addresses []string
	var waited, failed atomic.Int64
	for range servers {
		taken := make(chan struct{}, slots)
		server := &rig.Server{Address: rig.FreeAddress(), Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			taken <- struct{}{}
			// A wait in Caddy counts as much as one here.
			if sent, _ := strconv.ParseInt(r.Header.Get("X-Sent"), 10, 64); time.Since(time.Unix(0, sent)) > patience {
				waited.Add(1)
			}
			duration, _ := time.ParseDuration(r.Header.Get("X-Work"))
			time.Sleep(duration)
			<-taken
		})}
		if err := server.Start(); err != nil {
			return 0, err
		}
		defer server.Kill()
		addresses = append(addresses, server.Address)
	}
	caddy, err := startCaddy(s, fmt.Sprintf("reverse_proxy %s {\nlb_policy %s\n}", strings.Join(addresses, " "), policy))
	if err != nil {
		return 0, err
	}
	defer caddy.Stop()
	random, client, sent := rand.New(rand.NewPCG(1, 1)), rig.NewClient(), 0
	var histories [200]string
	var requests sync.WaitGroup
	for start, at := time.Now(), time.Duration(0); at < 2*s.length; sent++ {
		at += time.Duration(random.ExpFloat64() * float64(work) / (servers * slots * load))
		chat := random.IntN(len(histories))
		histories[chat] += fmt.Sprintf(`{"role": "user", "content": %q},`, randomWords(random, 40))
		request, _ := http.NewRequest(http.MethodPost, "http://"+caddy.Site, strings.NewReader(`{"model": "m", "messages": [`+strings.TrimSuffix(histories[chat], ",")+`]}`))
		request.Header.Set("X-Work", time.Duration(float64(work)*(0.5+random.Float64())).String())
		time.Sleep(time.Until(start.Add(at)))
		request.Header.Set("X-Sent", strconv.FormatInt(time.Now().UnixNano(), 10))
		requests.Go(func() {
			if reply, _ := rig.Fetch(client, request); reply.Status != http.StatusOK {
				failed.Add(1)
			}
		})
	}
	if requests.Wait(); failed.Load() > 0 {
		return 0, errors.New("some requests failed")
	}
	return float64(waited.Load()) / float64(sent), nil
}
