package integration

import (
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

const troubleshootingPage = "../docs/troubleshooting.md"

// symptoms brings about each symptom of the page, under the heading that shows it. Together they meet all of its console blocks, in order.
var symptoms = map[string]func(*testing.T, *transcripts){
	"Some users, at one time":               someUsersAreLoggedOut,
	"Most users, all the time":              mostUsersAreLoggedOut,
	"For up to ten seconds, on one backend": usersWaitForARestart,
	"For a long time, on one backend":       usersWaitForAFrozenBackend,
	"On all backends":                       usersWaitEverywhere,
	"A backend gets no traffic":             aBackendGetsNoTraffic,
	"A drain does not end":                  aDrainDoesNotEnd,
	"The command cannot reach Caddy":        caddyIsNotRunning,
}

func TestTroubleshootingShowsRealOutput(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile(troubleshootingPage)
	must(t, err)
	for _, section := range regexp.MustCompile(`(?m)^#+ `).Split(string(page), -1) {
		heading, text, _ := strings.Cut(section, "\n")
		blocks := codeBlock.FindAllStringSubmatch(text, -1)
		if blocks == nil {
			continue
		}
		t.Run(heading, func(t *testing.T) {
			t.Parallel()
			bringAbout := symptoms[heading]
			if bringAbout == nil {
				t.Fatal("no test brings about what this section shows")
			}
			shown := &transcripts{t: t}
			for _, block := range blocks {
				shown.left = append(shown.left, block[2])
			}
			bringAbout(t, shown)
			if len(shown.left) > 0 {
				t.Errorf("this is not checked:\n%s", shown.left[0])
			}
		})
	}
}

// transcripts has the console blocks of a section that have yet to be checked.
type transcripts struct {
	t    *testing.T
	left []string
}

// wantNext runs the command of the next block until it prints that block's lines, since a symptom may take a moment to show.
// edits are pairs of a word of the command and what to put in its place.
func (s *transcripts) wantNext(p *proxy, edits ...string) {
	s.t.Helper()
	command, lines, _ := strings.Cut(s.left[0], "\n")
	s.left = s.left[1:]
	command = strings.NewReplacer(edits...).Replace(strings.TrimPrefix(command, "$ "))
	for deadline := time.Now().Add(30 * time.Second); ; time.Sleep(100 * time.Millisecond) {
		// Some of the commands are meant to fail.
		output, _ := p.script(command)
		missing := missingLine(lines, output)
		if missing == "" {
			return
		}
		if time.Now().After(deadline) {
			s.t.Fatalf("the page has the line\n%s\nbut %s prints:\n%s", missing, command, output)
		}
	}
}

// varying matches what differs between runs: any word with a digit, such as a time, a count or an address, and the site's name.
var varying = regexp.MustCompile(`\d|^-$|^example\.com$`)

// missingLine returns the first of the shown lines whose other words the output does not have in one line, or "".
func missingLine(shown, output string) string {
	for line := range strings.Lines(shown) {
		var words []string
		for word := range strings.FieldsSeq(line) {
			if varying.MatchString(word) {
				words = append(words, `\S.*`)
			} else {
				words = append(words, regexp.QuoteMeta(word))
			}
		}
		if !regexp.MustCompile(`(?m)^` + strings.Join(words, " +") + ` *$`).MatchString(output) {
			return line
		}
	}
	return ""
}

// sendInBackground has each user send one request, which lasts until the test ends at the latest.
func (s shop) sendInBackground(users []visitor) {
	for _, user := range users {
		request, err := http.NewRequestWithContext(s.t.Context(), http.MethodGet, "http://"+s.Site+"/me", nil)
		must(s.t, err)
		request.Header.Set("Cookie", user.Header())
		go func() { _, _ = rig.Fetch(rig.NewClient(), request) }()
	}
}

func someUsersAreLoggedOut(t *testing.T, shown *transcripts) {
	s := openShop(t, "browser", "hold 1s", "")
	s.app.Kill()
	s.want(http.StatusUnauthorized, s.its, "/me")
	shown.wantNext(s.proxy)
	shown.wantNext(s.proxy, "1600851722f217a0", s.awaitLog(reassigned, "unhealthy").KeyHash)
}

func mostUsersAreLoggedOut(t *testing.T, shown *transcripts) {
	apps := startSessionApps(t, 3).addresses

	unpinned := startProxy(t, oneLine("cookie connect.sid", apps, ""))
	unpinned.entrance().browse(90)
	shown.wantNext(unpinned)

	site := sessionRing("cookie connect.sid", apps, "", "")
	apart := fleet{startProxy(t, site), startProxy(t, site)}
	startFront(t, apart).entrance(t).browse(180)
	shown.wantNext(apart[0])

	mistyped := startProxy(t, oneLine("header X-Usr", apps, ""))
	mistyped.entrance().browse(90)
	shown.wantNext(mistyped)
}

func usersWaitForARestart(t *testing.T, shown *transcripts) {
	s := openShop(t, "browser", "hold 1m", "")
	s.app.Kill()
	s.sendInBackground(s.its)
	shown.wantNext(s.proxy)
}

func usersWaitForAFrozenBackend(t *testing.T, shown *transcripts) {
	s := openShop(t, "browser", "", "")
	s.app.Hung.Store(true)
	s.sendInBackground(s.its)
	shown.wantNext(s.proxy)
}

func usersWaitEverywhere(t *testing.T, shown *transcripts) {
	s := openShop(t, "browser", "", "")
	for _, app := range s.apps.all {
		app.Hung.Store(true)
	}
	s.sendInBackground(slices.Concat(s.its, s.others))
	shown.wantNext(s.proxy)

	// Nothing listens at the store's address.
	withoutStore := startProxy(t, sessionRing("browser", s.apps.addresses, "store redis redis://"+rig.FreeAddress(), ""))
	shown.wantNext(withoutStore)
}

func aBackendGetsNoTraffic(t *testing.T, shown *transcripts) {
	s := openShop(t, "browser", "", "")
	s.reload(sessionRing("browser", slices.Concat(s.apps.addresses, startSessionApps(t, 1).addresses), "", ""))
	shown.wantNext(s.proxy)

	oneClient := startProxy(t, oneLine("client_ip", s.apps.addresses, ""))
	for range 250 {
		oneClient.get("/")
	}
	shown.wantNext(oneClient)
}

func aDrainDoesNotEnd(t *testing.T, shown *transcripts) {
	s := openShop(t, "browser", "", "")
	shown.wantNext(s.proxy, "app3:8080", s.app.Address)
	shown.wantNext(s.proxy, "app3:8080", s.app.Address)

	s.ring("undrain", s.app.Address)
	s.apps.all[1].Kill()
	s.apps.all[2].Kill()
	shown.wantNext(s.proxy, "app1:8080", s.app.Address)
}

func caddyIsNotRunning(t *testing.T, shown *transcripts) {
	shown.wantNext(newProxy(t))
}
