package integration

import (
	"bufio"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// docker runs the services of the Compose example on loopback addresses, with a resolver that answers as Docker's does.
// A container is in DNS from its start, and listens once it has booted.
type docker struct {
	t      *testing.T
	names  *resolver
	port   string
	boot   time.Duration
	random *rand.Rand
	// services has the containers that run, and booting waits for those that are starting.
	services map[string][]*rig.Server
	booting  sync.WaitGroup
}

// replicas is the example's number of containers for each service.
const replicas = 3

func startDocker(t *testing.T, boot time.Duration) *docker {
	d := &docker{t: t, names: startResolver(t), port: portOf(rig.FreeAddress()), boot: boot, random: rand.New(rand.NewPCG(1, 2))}
	d.services = map[string][]*rig.Server{}
	if _, err := startPoolAt(t, []string{"127.0.2.1:" + d.port}); err != nil {
		t.Skipf("this machine has only one loopback address: %v", err)
	}
	d.names.set("blue")
	d.names.set("green")
	t.Cleanup(func() {
		d.stop("blue")
		d.stop("green")
	})
	return d
}

// site returns the example's proxy, on this network.
func (d *docker) site() string {
	text, err := os.ReadFile("../compose/caddy/Caddyfile")
	must(d.t, err)
	site := siteBody(string(text))
	// A site with a name that is not edited must not run, since that would ask the machine's own resolver.
	for _, service := range []string{"blue", "green"} {
		site = replaced(d.t, site, "a "+service+" 8080 {", "a "+service+". "+d.port+" {\nresolvers "+d.names.address)
		site = replaced(d.t, site, service+":8080", service+":"+d.port)
	}
	return site
}

// up replaces a service's containers. They get free addresses at random, so some have been used before. With no app, each is a backend.
func (d *docker) up(service string, app http.Handler) {
	d.stop(service)
	free := slices.DeleteFunc(podAddresses(3*replicas, d.port), func(address string) bool {
		running := slices.Concat(d.services["blue"], d.services["green"])
		return slices.ContainsFunc(running, func(s *rig.Server) bool { return s.Address == address })
	})
	d.random.Shuffle(len(free), func(i, j int) { free[i], free[j] = free[j], free[i] })
	d.names.set(service, free[:replicas]...)
	for i, address := range free[:replicas] {
		b := new(backend)
		b.Address = address
		b.Handler = b
		if app != nil {
			b.Handler = app
		}
		d.services[service] = append(d.services[service], &b.Server)
		d.booting.Go(func() {
			time.Sleep(d.boot + d.boot*time.Duration(i)/replicas)
			if err := b.Start(); err != nil {
				d.t.Error(err)
			}
		})
	}
	if d.boot == 0 {
		d.booting.Wait()
	}
}

func (d *docker) stop(service string) {
	d.booting.Wait()
	for _, container := range d.services[service] {
		container.Kill()
	}
	delete(d.services, service)
	d.names.set(service)
}

// dockerCommand stands in for Docker's. It runs Caddy's commands itself, and has the test start and stop the services.
const dockerCommand = `docker() {
	case "$2" in
	exec) shift 4; "$@" ;;
	*) echo "$*" >&3; read -r _ ;;
	esac
}
`

// deploy runs the example's script, with a deadline of its own, and returns what that has printed.
// whileWaiting is called when the script has begun to wait for the old version's users.
func (d *docker) deploy(p *proxy, within time.Duration, whileWaiting func()) (output string) {
	text, err := os.ReadFile("../compose/deploy.sh")
	must(d.t, err)
	script := replaced(d.t, string(text), "--within 1h", "--within "+within.String())
	cmd := p.shell(dockerCommand + replaced(d.t, script, `"$(dirname "$0")"`, "."))
	orders, toOrders, err := os.Pipe()
	must(d.t, err)
	defer func() { _ = orders.Close() }()
	cmd.ExtraFiles = []*os.File{toOrders}
	cmd.Stdout, cmd.Stderr = toOrders, toOrders
	done, err := cmd.StdinPipe()
	must(d.t, err)
	must(d.t, cmd.Start())
	must(d.t, toOrders.Close())
	for lines := bufio.NewScanner(orders); lines.Scan(); {
		output += lines.Text() + "\n"
		words := strings.Fields(lines.Text())
		switch {
		case strings.HasPrefix(lines.Text(), "compose up"):
			d.up(words[len(words)-1], nil)
		case strings.HasPrefix(lines.Text(), "compose stop"):
			d.stop(words[len(words)-1])
		case strings.HasPrefix(lines.Text(), "new users now go to"):
			whileWaiting()
			continue
		default:
			continue
		}
		_, _ = fmt.Fprintln(done)
	}
	if err := cmd.Wait(); err != nil {
		d.t.Fatalf("%v: %s", err, output)
	}
	return output
}

// audience is users who each hold a socket, and send GETs and POSTs through all Caddys in turn.
type audience struct {
	t      *testing.T
	caddys fleet
	// pause is held by each request, and by a restart of Caddy, which no request would survive. restarts counts those.
	pause    sync.RWMutex
	restarts atomic.Int32
	stopped  atomic.Bool
	requests atomic.Int64
	// losses gets the time whenever a user has lost their backend or their socket.
	losses chan time.Time
}

// fetch returns the backend that has answered.
func (a *audience) fetch(v *rig.Visitor, turn int) string {
	a.pause.RLock()
	defer a.pause.RUnlock()
	a.requests.Add(1)
	p := a.caddys[turn/2%len(a.caddys)]
	request, _ := http.NewRequest([]string{http.MethodGet, http.MethodPost}[turn%2], "http://"+p.Site, strings.NewReader(when(turn%2 == 1, "an order")))
	request.Header.Set("Cookie", v.Header())
	reply, err := rig.Fetch(p.client, request)
	if err != nil || reply.Status != http.StatusOK {
		a.t.Errorf("a request got status %d, %v", reply.Status, err)
		return ""
	}
	for _, line := range reply.Header["Set-Cookie"] {
		if cookie, err := http.ParseSetCookie(line); err == nil {
			v.Cookies[cookie.Name] = cookie.Value
		}
	}
	return reply.Body
}

// openSocket returns a channel that is closed with the socket.
func (a *audience) openSocket(v *rig.Visitor, user int) (closed <-chan struct{}, closeIt func()) {
	a.pause.RLock()
	defer a.pause.RUnlock()
	ended := make(chan struct{})
	socket, err := rig.OpenStream(a.caddys[user%len(a.caddys)].Site, "Cookie: "+v.Header(), "Connection: Upgrade", "Upgrade: websocket")
	if err != nil || socket.Status != http.StatusSwitchingProtocols {
		a.t.Errorf("a socket got %+v, %v", socket, err)
		return ended, func() {}
	}
	go func() {
		socket.AwaitClose()
		close(ended)
	}()
	return ended, socket.Close
}

func (a *audience) browse(user int) {
	v := &rig.Visitor{Cookies: map[string]string{}}
	home := a.fetch(v, 0)
	restarts := a.restarts.Load()
	closed, closeSocket := a.openSocket(v, user)
	for turn := 1; !a.stopped.Load() && !a.t.Failed(); turn++ {
		time.Sleep(40 * time.Millisecond)
		if served := a.fetch(v, turn); served != home {
			a.losses <- time.Now()
			home = served
		}
		select {
		case <-closed:
			if a.restarts.Load() == restarts {
				a.losses <- time.Now()
			}
			closeSocket()
			restarts = a.restarts.Load()
			closed, closeSocket = a.openSocket(v, user)
		default:
		}
	}
	closeSocket()
}

func (a *audience) restart(p *proxy, site string) {
	a.pause.Lock()
	defer a.pause.Unlock()
	a.restarts.Add(1)
	p.Stop()
	p.client.CloseIdleConnections()
	p.start(site)
}

func TestBlueGreenExampleUnderLoad(t *testing.T) {
	t.Parallel()
	const users, within = 8, 2 * time.Second
	deploys, boot := 2, 200*time.Millisecond
	if *withApps {
		deploys, boot = 20, 2*time.Second
	}
	for _, setting := range []string{"one Caddy", "two Caddys that share Redis"} {
		t.Run(setting, func(t *testing.T) {
			t.Parallel()
			docker := startDocker(t, 0)
			docker.up("blue", nil)
			docker.boot = boot
			site := docker.site()
			a := &audience{t: t, losses: make(chan time.Time, 10_000)}
			if setting == "one Caddy" {
				a.caddys = fleet{startProxy(t, site)}
			} else {
				s := newStore(t).start()
				a.caddys = fleet{s.caddy(site), s.caddy(site)}
				site = shared(site)
			}
			var browsing sync.WaitGroup
			for user := range users {
				browsing.Go(func() { a.browse(user) })
			}
			defer browsing.Wait()
			defer a.stopped.Store(true)

			for deploy := range deploys {
				p := a.caddys[deploy/2%len(a.caddys)]
				// The deadline cannot be earlier than this, and status tells it unless the machine is so slow that it has passed.
				deadline := time.Now().Add(boot + within)
				output := docker.deploy(p, within, func() {
					// This is a moment after the switch.
					for _, m := range p.status().Members {
						if m.Deadline.After(deadline) {
							deadline = m.Deadline
						}
					}
					if deploy%3 == 1 {
						a.restart(p, site)
					}
				})
				wantIn(t, output, "compose up --detach --build --force-recreate "+[]string{"green", "blue"}[deploy%2], "waiting for ")
				a.wantLossesOnlyAfter(deadline, users)
			}
			if warnings := a.caddys[0].status().Warnings; warnings != nil {
				t.Errorf("status warns: %q", warnings)
			}
			t.Logf("%d requests through %d deploys", a.requests.Load(), deploys)
		})
	}
}

// wantLossesOnlyAfter waits until all users have left the old version, and checks that none had to before its deadline.
func (a *audience) wantLossesOnlyAfter(deadline time.Time, users int) {
	eventually(a.t, "the users have moved", func() bool { return len(a.losses) >= users })
	// Each user then sends several more requests, and so has noticed their socket's end too.
	sent := a.requests.Load()
	eventually(a.t, "the users go on", func() bool { return a.requests.Load() > sent+int64(10*users) })
	for len(a.losses) > 0 {
		if at := <-a.losses; at.Before(deadline) {
			a.t.Errorf("a user was cut off %v before the deadline", deadline.Sub(at))
		}
	}
}

func TestTheGuideShowsTheExamplesOwnFiles(t *testing.T) {
	t.Parallel()
	read := func(path string) string {
		text, err := os.ReadFile(path)
		must(t, err)
		return string(text)
	}
	wantIn(t, read(deploys), read("../compose/caddy/Caddyfile"))
	command := replaced(t, recipe(t, deploys, "Deploy\n", "text", nil), "green", `"$new"`)
	command = replaced(t, command, "caddy ", "")
	wantIn(t, read("../compose/deploy.sh"), command)
	if _, err := exec.LookPath("../compose/deploy.sh"); err != nil {
		t.Error(err)
	}
}

func TestTheExampleReplacesNoContainerThatHasUsers(t *testing.T) {
	t.Parallel()
	docker := startDocker(t, 0)
	docker.up("green", nil)
	p := startProxy(t, docker.site())
	// Only green runs, as after the loss of Caddy's data.
	wantIn(t, docker.deploy(p, time.Second, func() {}), "force-recreate blue")

	v := &rig.Visitor{Cookies: map[string]string{}}
	v.Get(p.client, p.Site, "/")
	v.Get(p.client, p.Site, "/")
	docker.up("green", nil)
	// The deadline cannot be earlier than this, however long the command takes.
	deadline := time.Now().Add(3 * time.Second)
	p.mustScript("caddy ring switch green --within 3s")
	// That deploy was interrupted, and the next comes while blue still has a user.
	output := docker.deploy(p, time.Second, func() {
		if time.Now().Before(deadline) {
			t.Error("blue was replaced before its deadline")
		}
	})
	wantIn(t, output, "force-recreate blue")
}
