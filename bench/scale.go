package main

import (
	"cmp"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/miekg/dns"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func scale(s settings) error {
	rows := [][]string{{"", header.name, ours.name}}
	for _, c := range []struct {
		name string
		run  func(settings, contender) (string, error)
	}{
		{"1,000 sites, a named ring each, on the same 30 backends: live heap", manySites},
		{"1,000 idle sites of three backends, with a named browser ring or Caddy's cookie policy: live heap, share of a core, open files", idleSites(true)},
		{"The same with unnamed rings, and a user on each", idleSites(false)},
		{"1,000 SRV members, one replaced a second: p99 at 200 requests a second", changingPool},
		{"One of 1,000 members flaps once a second: share of a core", flapping},
		{"80 placeholder pools of 100, used in turn: CPU a request", manyPools("")},
		{"The same with vnodes 1024", manyPools("vnodes 1024")},
	} {
		progress.Printf("scale: %s", c.name)
		row := []string{c.name}
		for _, policy := range []contender{header, ours} {
			cell, err := c.run(s, policy)
			if err != nil {
				return fmt.Errorf("%s, %s: %w", c.name, policy.name, err)
			}
			row = append(row, cell)
		}
		rows = append(rows, row)
	}
	printTable("Large configs and pools", rows)
	return nil
}

func startCaddy(s settings, site string) (*rig.Caddy, error) {
	caddy := rig.NewCaddy(s.dir)
	return caddy, caddy.Start(caddy.Caddyfile("", site))
}

func freeAddresses(n int) string {
	addresses := make([]string, n)
	for i := range addresses {
		addresses[i] = rig.FreeAddress()
	}
	return strings.Join(addresses, " ")
}

const siteCount = 1000

// noKeepAlive keeps idle connections to backends out of the count of open files.
const noKeepAlive = "\ntransport http {\nkeepalive off\n}"

// startSites starts a Caddy with many sites. proxy returns the upstreams and the policy of each.
func startSites(s settings, proxy func(site int) (upstreams, policy string)) (*rig.Caddy, error) {
	caddy := rig.NewCaddy(s.dir)
	_, port, _ := net.SplitHostPort(caddy.Site)
	config := []byte(caddy.Caddyfile("", ""))
	for i := range siteCount {
		upstreams, policy := proxy(i)
		config = fmt.Appendf(config, "http://site%d.test:%s {\nreverse_proxy %s {\n%s\n}\n}\n", i, port, upstreams, policy)
	}
	return caddy, caddy.Start(string(config))
}

func manySites(s settings, c contender) (string, error) {
	pool := freeAddresses(30)
	caddy, err := startSites(s, func(site int) (string, string) { return pool, c.policyLine(fmt.Sprint("name site", site)) })
	if err != nil {
		return "", err
	}
	defer caddy.Stop()
	return heapOf(caddy)
}

// idleSites gives each site backends of its own, or else unnamed rings would merge into one.
// Each has the one that runs, and two more that get no request. Its user goes there by the fallback policy,
// so no ring places a key, and the heap leaves out the 57 kB that the points of each would then take.
func idleSites(named bool) func(settings, contender) (string, error) {
	return func(s settings, c contender) (string, error) {
		farm, err := rig.StartFarm(1, 1000, func(int, *http.Request) {})
		if err != nil {
			return "", err
		}
		defer farm.Kill()
		caddy, err := startSites(s, func(site int) (upstreams, policy string) {
			spares := fmt.Sprintf("unix/site%[1]d-a.sock unix/site%[1]d-b.sock", site)
			upstreams = farm[0].Address + " " + spares
			if c == header {
				return upstreams, "lb_policy cookie {\nfallback first\n}" + noKeepAlive
			}
			name := when(named, fmt.Sprint("name site", site))
			return upstreams, "lb_policy consistent_ring browser {\nfallback first\n" + name + "\n}" + noKeepAlive
		})
		if err != nil {
			return "", err
		}
		defer caddy.Stop()
		if !named {
			if err := visitSites(caddy); err != nil {
				return "", err
			}
			// A ring is watched closely for ten seconds after its last request.
			time.Sleep(11 * time.Second)
		}
		return idleCosts(s, caddy)
	}
}

// visitSites gives each site a user whose cookie has come back.
func visitSites(caddy *rig.Caddy) error {
	client := rig.NewClient()
	defer client.CloseIdleConnections()
	for site := range siteCount {
		host, cookie := fmt.Sprintf("site%d.test", site), ""
		for range 2 {
			reply, err := rig.Get(client, "http://"+caddy.Site, "Host", host, "Cookie", cookie)
			if err != nil {
				return err
			}
			if reply.Status != http.StatusOK {
				return fmt.Errorf("%s: status %d", host, reply.Status)
			}
			cookie, _, _ = strings.Cut(reply.Header.Get("Set-Cookie"), ";")
		}
	}
	return nil
}

func idleCosts(s settings, caddy *rig.Caddy) (string, error) {
	heap, err := heapOf(caddy)
	used, cpuErr := cpuDuring(caddy.Process, func() error {
		time.Sleep(s.length)
		return nil
	})
	files, filesErr := os.ReadDir(fmt.Sprintf("/proc/%d/fd", caddy.PID()))
	return fmt.Sprintf("%s, %s, %d", heap, percent(used.Seconds()/s.length.Seconds()), len(files)), cmp.Or(err, cpuErr, filesErr)
}

func heapOf(caddy *rig.Caddy) (string, error) {
	var profile rig.Reply
	// What sits in a sync.Pool goes only at the second collection.
	for range 2 {
		var err error
		if profile, err = rig.Get(rig.NewClient(), "http://"+caddy.Admin+"/debug/pprof/heap?gc=1&debug=1"); err != nil {
			return "", err
		}
	}
	bytes, err := strconv.Atoi(regexp.MustCompile(`# HeapAlloc = (\d+)`).FindStringSubmatch(profile.Body)[1])
	return fmt.Sprintf("%d MB", bytes/1e6), err
}

// discovered starts a Caddy whose pool is an SRV name. first and size give the numbers of a name's members, which are all one backend.
func discovered(s settings, c contender, name, options string, members func(name string) (first, size int)) (caddy *rig.Caddy, stop func(), err error) {
	farm, err := rig.StartFarm(1, 1000, func(int, *http.Request) {})
	if err != nil {
		return nil, nil, err
	}
	resolver, port := rig.FreeAddress(), netip.MustParseAddrPort(farm[0].Address).Port()
	stopDNS, err := rig.ServeDNS(resolver, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		question, reply := query.Question[0], new(dns.Msg).SetReply(query)
		head := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET}
		reply.Authoritative, reply.Compress = true, true
		switch question.Qtype {
		case dns.TypeA:
			reply.Answer = []dns.RR{&dns.A{Hdr: head, A: net.IPv4(127, 0, 0, 1)}}
		case dns.TypeSRV:
			first, size := members(question.Name)
			for i := range size {
				reply.Answer = append(reply.Answer, &dns.SRV{Hdr: head, Port: port, Target: fmt.Sprintf("m%d.test.", first+i)})
			}
		}
		_ = w.WriteMsg(reply)
	}))
	if err == nil {
		caddy, err = startCaddy(s, fmt.Sprintf("reverse_proxy {\ndynamic srv %s {\nrefresh 1s\nresolvers tcp/%s\n}\ntransport http {\nresolvers %[2]s\n}\n%s\n}", name, resolver, c.policyLine(options)))
	}
	if err != nil {
		farm.Kill()
		return nil, nil, err
	}
	return caddy, func() {
		caddy.Stop()
		farm.Kill()
		_ = stopDNS()
	}, nil
}

func changingPool(s settings, c contender) (string, error) {
	begun := time.Now()
	caddy, stop, err := discovered(s, c, "app.test", "", func(string) (int, int) { return int(time.Since(begun).Seconds()), 1000 })
	if err != nil {
		return "", err
	}
	defer stop()
	client, gap := rig.NewClient(), 5*time.Millisecond
	defer client.CloseIdleConnections()
	if _, err := rig.Ask(client, caddy.Site, "first", 0); err != nil {
		return "", err
	}
	latencies, failures, start := make([]time.Duration, s.length/gap), make([]error, s.length/gap), time.Now()
	var requests sync.WaitGroup
	for i := range latencies {
		due := start.Add(time.Duration(i) * gap)
		time.Sleep(time.Until(due))
		requests.Go(func() {
			_, failures[i] = rig.Ask(client, caddy.Site, strconv.Itoa(i), 0)
			latencies[i] = time.Since(due)
		})
	}
	requests.Wait()
	slices.Sort(latencies)
	return duration(latencies[len(latencies)*99/100]), cmp.Or(failures...)
}

// cpuDuring reads Linux's account of a process, which goes in hundredths of a second.
func cpuDuring(p *rig.Process, work func() error) (used time.Duration, err error) {
	for _, sign := range []time.Duration{-1, 1} {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.PID()))
		if err != nil {
			return 0, err
		}
		for _, field := range strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')'):]))[12:14] {
			ticks, _ := strconv.Atoi(field)
			used += sign * time.Duration(ticks) * 10 * time.Millisecond
		}
		if sign < 0 {
			if err := work(); err != nil {
				return 0, err
			}
		}
	}
	return used, nil
}

// flapping sends one key's request each second to members that do not listen. Its owner is then unhealthy for half a second.
// Without the bound the ring does not fail over, which would take all the others off too.
func flapping(s settings, c contender) (string, error) {
	caddy, err := startCaddy(s, fmt.Sprintf("reverse_proxy %s {\n%s\nfail_duration 500ms\n}", freeAddresses(1000), c.policyLine("balance_factor off")))
	if err != nil {
		return "", err
	}
	defer caddy.Stop()
	client, seconds := rig.NewClient(), int(s.length.Seconds())
	used, err := cpuDuring(caddy.Process, func() error {
		for range seconds {
			if _, err := rig.Get(client, "http://"+caddy.Site, "X-Key", "k"); err != nil {
				return err
			}
			time.Sleep(time.Second)
		}
		return nil
	})
	if flaps := strings.Count(caddy.Output(), "upstream joined ring"); c == ours && flaps < seconds-1 {
		err = fmt.Errorf("only %d flaps were logged", flaps)
	}
	return percent(used.Seconds() / float64(seconds)), err
}

func manyPools(options string) func(settings, contender) (string, error) {
	const pools, rounds = 80, 10
	return func(s settings, c contender) (string, error) {
		caddy, stop, err := discovered(s, c, "{header.X-Key}.test", options, func(name string) (int, int) {
			tenant, _ := strconv.Atoi(strings.Trim(name, "tes."))
			return 100 * tenant, 100
		})
		if err != nil {
			return "", err
		}
		defer stop()
		client := rig.NewClient()
		ask := func(requests int) (err error) {
			for i := 0; i < requests && err == nil; i++ {
				_, err = rig.Ask(client, caddy.Site, fmt.Sprint("t", i%pools), 0)
			}
			return err
		}
		if err := ask(pools); err != nil {
			return "", err
		}
		used, err := cpuDuring(caddy.Process, func() error { return ask(pools * rounds) })
		return fmt.Sprintf("%.2f ms%s", 1000*used.Seconds()/pools/rounds, when(strings.Contains(caddy.Output(), "lower vnodes"), ", with a warning")), err
	}
}
